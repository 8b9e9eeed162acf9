"""`submit script.sbatch` runs where it was submitted from, and takes arguments."""

from tests.support.live import Live

SCRIPT = """#!/bin/bash
#SBATCH --job-name=train
sh src/train.sh "$@"
"""


def test_it_runs_in_the_folder_that_it_was_submitted_from_with_its_arguments(live):
    live.up()
    # This is the same installation, from a shell that is in the project's root.
    shell = Live(live.write("project", {"slurm/train.slurm": SCRIPT}).parent)
    shell.env = live.env
    (shell.folder / "src").mkdir()
    (shell.folder / "src/train.sh").write_text('printf "[%s]" "$@"; exit 3')
    shell.command("submit", "slurm/train.slurm", "a b", "--", "--lr=$1")
    live.wait("train", "failed")
    assert live.log("train").strip() == "[a b][--lr=$1]"

    (shell.folder / "src/train.sh").write_text('printf "again [%s]" "$1"')
    again = shell.json("retry", "train")["id"]
    live.wait(again)
    assert live.log(again).strip() == "again [a b]"
    assert "Only an sbatch script" in shell.command("submit", "job.yaml", "a", expect=2).stderr
