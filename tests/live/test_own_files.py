"""These tests cover what is sent with a job, the tiers that then bind it, and how its
script ends.
"""

import shutil
import subprocess
import sys
import venv

import pytest

from burstlane.model.errors import InputError
from tests.support.live import Live
from tests.support.policy import burst, home
from tests.support.wheels import Index

pytestmark = pytest.mark.slow

SAVE = """
import os, numpy
from burstlane.checkpoint import Checkpointer
rows = open(os.environ["BURSTLANE_DATASET_CLAIMS"] + "/rows.csv").read()
print(rows)
open(os.environ["BURSTLANE_OUTPUT_DIR"] + "/rows.csv", "w").write("made from " + rows)
with Checkpointer() as checkpoints:
    checkpoints.save(1, {"weights": numpy.arange(3)})
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Home has a T4, and only a pool abroad has an A100. The store lies in a project's folder."""
    live = Live(folder := tmp_path_factory.mktemp("site"))
    (folder / "data/claims").mkdir(parents=True)
    (folder / "data/claims/rows.csv").write_text("Ada,SECRET\n")
    datasets = {
        "corpus": {"tier": "open", "copies": {"home": "data"}},
        "claims": {"tier": "on-prem", "copies": {"home": "data/claims"}},
        "crawl": {"tier": "open", "copies": {"home": "s3://crawl/2026"}},
    }
    try:
        yield live.up(
            pools={"home": home(gpus="T4:1", on_prem=True), "abroad": burst(country="US")},
            server={"country": "GB", "on_prem": True, "store": "jobs/stored/store"},
            teams={"default": {"default_tier": "open"}},
            datasets=datasets,
        )
    finally:
        live.close()


@pytest.fixture(scope="module")
def private(site):
    site.submit("private", "python save.py", {"save.py": SAVE}, datasets="claims")
    return site.wait("private")["id"]


def send_abroad(site, name):
    return site.submit(name, "find . -type f | sort", gpus="A100:1")


def project(site, name):
    (folder := site.folder / "jobs" / name).mkdir(parents=True)
    return folder


def test_downloaded_outputs_bind_the_job_that_carries_them(site, private):
    folder = project(site, "outputs")
    site.command("outputs", private, folder / "outputs")
    with pytest.raises(InputError, match=r"rows\.csv came from private, so tier on-prem binds"):
        send_abroad(site, "outputs")
    [decision] = site.client.dry_run(site.write("outputs", run="true"))
    assert decision["tiers"] == ["on-prem"]

    shutil.copyfile(folder / "outputs/rows.csv", folder / "copy.txt")
    (folder / ".burstlaneignore").write_text("outputs/\n")
    with pytest.raises(InputError, match=r"copy\.txt came from private"):
        send_abroad(site, "outputs")
    (folder / "copy.txt").unlink()
    site.wait(send_abroad(site, "outputs"))
    assert site.log("outputs").split() == ["./.burstlaneignore", "./job.yaml"]


def test_so_do_an_exported_checkpoint_and_a_saved_log(site, private):
    site.command("checkpoints", "export", private, project(site, "export") / "w.safetensors")
    with (project(site, "log") / "log.txt").open("w") as log:
        words = [sys.executable, "-m", "burstlane", "logs", private]
        subprocess.run(words, stdout=log, env=site.env, check=True)
    for name in ("export", "log"):
        with pytest.raises(InputError, match="came from private"):
            send_abroad(site, name)


def test_a_download_inside_an_environment_binds_too(site, private):
    venv.create(environment := site.folder / "environment", symlinks=True)
    site.command("outputs", private, environment / "share")
    with pytest.raises(InputError, match="came from private"):
        site.submit("packed", "true", gpus="A100:1", environment=str(environment))


def test_the_store_and_a_backup_stay_behind(site, private):
    site.command("backup", site.folder / "jobs/stored/nightly.gz")
    site.wait(send_abroad(site, "stored"))
    assert site.log("stored").split() == ["./job.yaml"]
    with pytest.raises(InputError, match="inside the store"):
        site.client.submit({"run": "true"}, folder=site.folder / "jobs/stored/store/outputs")


def test_a_dataset_inside_another_binds_work_that_reads_the_outer_one(site):
    with pytest.raises(InputError, match="on-prem"):
        site.submit("outer", "true", gpus="A100:1", datasets="corpus")
    assert any("'claims' lies inside 'corpus'" in one for one in site.client.server()["warnings"])


@pytest.mark.parametrize("gpus", ["T4:1", "A100:1"])
def test_a_buckets_url_reaches_the_job_as_it_is(site, gpus):
    job = site.submit("url", "echo $BURSTLANE_DATASET_CRAWL", gpus=gpus, datasets="crawl")
    site.wait(job)
    assert site.log(job) == "s3://crawl/2026\n"


def test_a_crash_fails_the_job_but_a_batch_script_keeps_its_rules(site):
    script = "echo one\npython -c 'raise SystemExit(3)' | tee log\necho three\n"
    site.submit("piped", script)
    batch = project(site, "batch") / "job.sbatch"
    batch.write_text(f"#!/bin/bash\n#SBATCH --job-name=batch\n{script}")
    site.client.submit(batch)
    failed = site.wait("piped", "failed")
    assert failed["message"] == f"exited with code 3 at line 2: {script.splitlines()[1]}"
    assert (failed["exit_code"], site.log("piped")) == (3, "one\n")
    site.wait("batch")


def test_a_sidecar_is_strict_too(site):
    sidecars = [{"name": "loader", "run": "false | cat\nsleep 600"}]
    job = site.submit("side", "sleep 600", sidecars=sidecars)
    site.wait_for_log(job, "The sidecar loader exited with code 1 at line 1: false | cat")
    site.client.cancel(job)


def test_an_editable_install_imports_the_code_that_was_sent(site):
    folder = project(site, "editable")
    venv.create(folder / ".venv", symlinks=True)
    [packages] = folder.glob(".venv/lib/*/site-packages")
    (packages / "own.pth").write_text(f"{folder}/src\n")
    script = "python -c 'import os, own; print(os.path.relpath(own.__file__))'"
    site.wait(site.submit("editable", script, {"src/own.py": ""}, environment=".venv"))
    assert site.log("editable") == "src/own.py\n"


def test_the_command_line_takes_requirements_and_a_checkpoint_folder(site, monkeypatch):
    folder, index = project(site, "inline"), Index(site.folder / "index")
    index.add("trainer", "1.0")
    (folder / "requirements.txt").write_text(f"--index-url {index.url}\ntrainer\n")
    (folder / "train.py").write_text("import trainer; trainer.main()")
    monkeypatch.setattr(site, "folder", folder)
    words = ["run", "--gpus", "1", "--env", "PIP_CONFIG_FILE=/dev/null", "--checkpoint-dir", "ckpt"]
    done = site.command(*words, "--requirements", "requirements.txt", "--", "python", "train.py")
    index.close()
    assert "trainer 1.0" in done.stdout
    (folder / ".gitignore").write_text("*.txt\n")
    refusal = site.command(*words, "--requirements", "requirements.txt", "--", "true", expect=2)
    assert "needs requirements.txt, which is not sent" in refusal.stderr
