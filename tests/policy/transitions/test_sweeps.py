"""These tests run sweeps on the virtual clock: their pace, their ends and their price."""

from dataclasses import replace

import pytest

from burstlane.model.errors import InputError
from burstlane.model.events import CancelRequested, MemberExited, Submission, Submitted
from burstlane.model.workload.remote import RemotePlace, ResolvedInput
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.model.yaml.documents import validate
from burstlane.model.yaml.tree import read_trees
from burstlane.policy.money.remote_transfers import input_fetches
from burstlane.policy.scheduler.quotes import quote
from burstlane.policy.transitions.apply import apply
from tests.support.policy import HOUR, Rehearsal, burst, home, offer

SIX = {"sweep": {"lr": [1, 2, 3, 4, 5, 6]}}


def running(rehearsal):
    return sorted(int(attempt.task.split(".")[1]) for attempt in rehearsal.state.attempts.values())


def job_of(rehearsal, **keys):
    spec = WorkloadSpec.model_validate({"run": "true", "gpus": 1} | keys)
    return Submission("search", "search", "default", spec, rehearsal.world.now)


def test_a_list_of_trials_is_tried_with_each_combination_of_the_grid():
    keys = {"trials": [{"lr": "1e-4", "batch": 8}, {"lr": "3e-4"}], "sweep": {"seed": [0, 1]}}
    spec = WorkloadSpec.model_validate({"run": "true"} | keys)
    assert [spec.trial(index) for index in range(spec.task_count)] == [
        {"lr": "1e-4", "batch": "8", "seed": "0"},
        {"lr": "1e-4", "batch": "8", "seed": "1"},
        {"lr": "3e-4", "seed": "0"},
        {"lr": "3e-4", "seed": "1"},
    ]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("sweep: [{lr: 1}]", "under `trials`"),
        ("trials: [{lr: 1}]\nsweep: {lr: 2}", r"trials\[0\].lr: `sweep` sets this too"),
        ("trials: [{BURSTLANE_ID: 1}]", "burstlane sets this"),
        ("despite_failures: true", "needs `after`"),
        ("inputs: {a-b: s3://lab/a, a_b: s3://lab/b}", "another meaning"),
        ("inputs: {prepare: s3://lab/a}\nafter: prepare", "another meaning"),
        ("outputs: [s3://lab/a, s3://lab/b]", "one bucket"),
        ("outputs: hf://org/model", "not to a hub"),
        ("cron: 0 2 * *", "five fields"),
        ("cron: 0 0 31 2 *", "not a schedule"),
        ("notify: failure", "failed"),
        ("python: 2.7", "from 3.8 on"),
    ],
)
def test_mistakes_are_refused_with_the_fix(keys, words):
    with pytest.raises(InputError, match=words):
        validate(WorkloadSpec, read_trees(f"run: x\n{keys}", "job.yaml")[0])


def test_max_parallel_holds_through_a_restart_and_cancelled_trials():
    rehearsal = Rehearsal(pools={"home": home(gpus="A100:8")})
    rehearsal.submit("search", max_parallel=2, **SIX)
    assert running(rehearsal) == [0, 1]
    rehearsal.state.reindex(rehearsal.state.fleet)
    rehearsal.happen(CancelRequested, "search", "ana", 2)  # It has not had its turn.
    assert running(rehearsal) == [0, 1]
    rehearsal.advance(HOUR / 2)
    rehearsal.happen(CancelRequested, "search", "ana", 0)
    rehearsal.advance(60)
    assert running(rehearsal) == [1, 3]
    rehearsal.advance(HOUR / 2)
    assert running(rehearsal) == [3, 4]
    rehearsal.advance(5 * HOUR)
    search = rehearsal.workloads["search"]
    assert (search.state, search.ended_tasks) == ("succeeded", {"succeeded": 4, "cancelled": 2})


@pytest.mark.parametrize(
    ("keys", "tasks"), [({"shards": 2}, [1]), ({"sweep": {"a": [1, 2]}}, [0, 1])]
)
def test_a_job_that_lacks_a_shard_or_all_its_trials_has_not_succeeded(keys, tasks):
    rehearsal = Rehearsal(pools={"home": home(gpus="A100:8")})
    rehearsal.submit("search", **keys)
    for task in tasks:
        rehearsal.happen(CancelRequested, "search", "ana", task)
    rehearsal.advance(2 * HOUR)
    assert rehearsal.workloads["search"].state == "cancelled"


def test_a_cancelled_trial_whose_node_is_lost_first_does_not_start_again():
    rehearsal = Rehearsal(pools={"home": home(gpus="A100:8")})
    rehearsal.submit("search", **SIX)
    apply(rehearsal.state, CancelRequested(rehearsal.world.now, "search", "ana", 3))
    rehearsal.happen(MemberExited, "search.3.1", 0, None, "lost")
    assert running(rehearsal) == [0, 1, 2, 4, 5]


def test_a_stage_may_follow_a_failure_but_not_a_cancellation():
    rehearsal = Rehearsal(pools={"home": home(gpus="A100:8")})
    for first in ("fails", "stopped"):
        rehearsal.submit(first)
        rehearsal.submit(f"{first}-report", after=[first], despite_failures=True)
    rehearsal.submit("strict", after=["fails"])
    rehearsal.happen(MemberExited, "fails.0.1", 0, 1)
    rehearsal.happen(CancelRequested, "stopped")
    rehearsal.advance(2 * HOUR)
    states = [
        rehearsal.workloads[name].state for name in ("fails-report", "stopped-report", "strict")
    ]
    assert states == ["succeeded", "cancelled", "failed"]


@pytest.mark.parametrize(
    ("keys", "wait", "pool", "rented"),
    [
        ({}, 0, {"max_gpus": 16}, 9),
        ({}, "17h", {"max_gpus": 16}, 7),
        ({}, 0, {"max_gpus": 2, "boot_time": "5m"}, 6),
        ({"max_parallel": 1}, 0, {}, 0),
        ({"max_parallel": 2}, 0, {}, 5),
        (
            {"gpus": "H100:1"},
            0,
            {"offers": [offer(gpus="H100:4", cpus=32, on_demand=12)], "max_gpus": 16},
            10,
        ),
    ],
)
def test_a_quote_is_what_the_whole_sweep_then_costs(keys, wait, pool, rented):
    pools = {"home": home(), "london": burst(idle_timeout=0, **pool)}
    lanes = [{"name": "all", "pools": list(pools), "max_wait": wait}]
    rehearsal = Rehearsal(pools=pools, lanes=lanes)
    keys |= {"sweep": {"lr": list(range(10))}, "duration": "8h", "market": "on-demand"}
    quoted = quote(rehearsal.state, job_of(rehearsal, **keys), rehearsal.world.now)
    rehearsal.submit("search", takes=8 * HOUR, **keys)
    rehearsal.advance(100 * HOUR)
    assert (
        quoted.rented_tasks == rehearsal.places("search").count(("london", "on-demand")) == rented
    )
    assert quoted.billed / 1e6 == pytest.approx(rehearsal.spent(), rel=0.01)


def test_a_quote_rents_nothing_that_the_budget_forbids():
    rehearsal = Rehearsal(budget=0)
    job = job_of(rehearsal, duration="1h", market="on-demand", **SIX)
    quoted = quote(rehearsal.state, job, rehearsal.world.now)
    assert (quoted.rented_tasks, quoted.billed) == (0, 0)


def test_an_input_is_priced_for_each_node_that_has_yet_to_fetch_it():
    rehearsal = Rehearsal(pools={"home": home(gpus=0), "london": burst(max_gpus=2)})
    corpus = ResolvedInput(
        "corpus", RemotePlace("s3://lab/corpus"), 100 * 10**9, "v1", has_keys=True
    )
    job = replace(job_of(rehearsal, duration="1h", market="on-demand", **SIX), inputs=(corpus,))
    quoted = quote(rehearsal.state, job, rehearsal.world.now)
    rehearsal._takes["search"] = HOUR
    rehearsal.happen(Submitted, job)
    rehearsal.advance(10 * HOUR)
    # Two nodes each fetch 100 GB, at S3's $0.09 a GB.
    assert rehearsal.spent(kind="transfer") == 18 < quoted.billed / 1e6 - 18
    public = replace(corpus, has_keys=False)
    [fetch] = input_fetches(rehearsal.state, "default", [public], "london", (), [""])
    assert fetch.cost == 0 < fetch.seconds
