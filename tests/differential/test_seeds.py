"""A few seeds of the differential test. `python -m tests.differential` runs any number."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.differential.comparing import differences, results_in
from tests.differential.plans import DEEPSPEED, SCRIPTS, Blow, Plan, plan_of
from tests.differential.sites import Site, SlurmSite
from tests.support.checkpoints import require
from tests.support.parts import missing


def check_all(site, plans):
    with ThreadPoolExecutor(len(plans)) as pool:
        outcomes = list(pool.map(site.check, plans))
    for outcome in outcomes:
        assert not outcome.problems, f"{outcome.plan}\n{outcome.log}"
    assert sum(outcome.resumed for outcome in outcomes), "no job was interrupted and resumed"
    return outcomes


@pytest.mark.slow
def test_scripts_without_a_trainer_end_as_if_undisturbed(live):
    plans = [plan_of(seed) for seed in (5, 6, 8, 9, 15)]
    assert len({plan.script for plan in plans}) == len(plans)
    check_all(Site(live).up(), plans)


@pytest.mark.torch
def test_trainers_that_lose_their_node_after_the_best_epoch_still_return_it(live):
    require("lightning", "transformers")
    late = (Blow("reclaim", after_lines=26, delay_s=0, notice_s=0),)
    plans = [Plan(0, script, late) for script in ("lightning-alone", "transformers")]
    outcomes = check_all(Site(live).up(), plans)
    best = [json.loads(outcome.results["result.json"])["best"] for outcome in outcomes]
    assert best == [1, "checkpoint-12"]


@pytest.mark.torch
def test_deepspeed_resumes_from_its_own_checkpoints(live):
    if not (DEEPSPEED / "installed").exists():
        missing("DeepSpeed (run scripts/install-deepspeed.sh)")
    check_all(Site(live).up(), [Plan(0, "deepspeed", (Blow("reclaim", 17, 0, 0),))])


@pytest.mark.slurm
@pytest.mark.parametrize(("seed", "move"), [(157, "out"), (32, "home")])
def test_a_job_moves_between_slurm_and_a_rented_node(slurm_cluster, seed, move):
    assert plan_of(seed).move == move
    outcome = SlurmSite(slurm_cluster).up().check(plan_of(seed))
    assert not outcome.problems, outcome.log


def test_the_comparison_allows_a_repeated_line_but_not_a_lost_one(tmp_path):
    def results(lines, **files):
        folder = tmp_path / lines
        folder.mkdir()
        for name, text in {"results.jsonl": "\n".join(lines), **files}.items():
            (folder / name).write_text(text)
        return results_in(folder, SCRIPTS["cursor"])

    expected = results("abc", kept="1")
    assert differences(expected, results("abbc", kept="1")) == []
    assert differences(expected, results("ac", deleted="")) == [
        "deleted should not be there",
        "kept is missing",
        "results.jsonl differs",
    ]
