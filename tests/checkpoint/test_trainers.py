"""Real trainers, disturbed wherever a notice or a kill can fall, against their undisturbed runs."""

import pytest

from tests.support.checkpoints import finish, require, start_job

pytestmark = [pytest.mark.torch, pytest.mark.computing, pytest.mark.timeout(1200)]

SHARED = ["everywhere", "files_lost", "files_newer", "long_epochs", "workers", "folds"]
SHARED += ["folds_skipped", "ddp", "fsdp2", "fsdp"]
EXACT = {
    "lightning": [*SHARED, "resumable_loader", "validation_in_a_step", "averaging", "same_trainer"],
    "transformers": [*SHARED, "every_epoch", "ends_in_an_epoch"],
}
FRAMEWORKS = pytest.mark.parametrize("framework", EXACT)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Return a case's undisturbed and disturbed runs. One process runs all of a framework's."""
    require("torch")
    import torch

    folders = {}

    def load(framework, case):
        require(framework)
        if framework not in folders:
            folders[framework] = tmp_path_factory.mktemp(framework)
            assert finish(start_job(f"{framework}_cases", folders[framework]), timeout=1100) == [0]
        return torch.load(folders[framework] / f"{case}.pt").values()

    return load


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def trained(moments):
    return [moment for moment in moments if "train" in moment]


@pytest.mark.parametrize(("framework", "case"), [(f, c) for f in EXACT for c in EXACT[f]])
def test_it_ends_bit_identical_to_the_undisturbed_run(runs, framework, case):
    undisturbed, disturbed = runs(framework, case)
    ranks = len(undisturbed["codes"][0])
    assert undisturbed["codes"] == [[0] * ranks]
    codes = [-9 if stop.startswith("kill") else 143 for stop in disturbed["stops"]]
    assert disturbed["codes"] == [[code] * ranks for code in [*codes, 0]]
    assert plain(disturbed["result"]) == plain(undisturbed["result"])
    if case != "files_newer":  # No step is lost, and none is taken twice.
        all_moments = [moment for attempt in disturbed["moments"] for moment in attempt]
        assert trained(all_moments) == trained(undisturbed["moments"][0])


@pytest.mark.parametrize(
    ("framework", "steps", "best", "total"),
    [("lightning", 12, "epoch=1", 24), ("transformers", 8, "checkpoint-4", 24)],
)
def test_it_stops_early_and_returns_the_best_model(runs, framework, steps, best, total):
    _, disturbed = runs(framework, "everywhere")
    assert (disturbed["result"]["steps"], disturbed["result"]["best"]) == (steps, best)
    assert disturbed["moments"][-1] == ["ended"]  # Started again after it had ended.
    assert {report["total_steps"] for report in disturbed["reports"]} == {total}


@FRAMEWORKS
def test_a_notice_during_validation_stops_it_at_that_batch(runs, framework):
    _, disturbed = runs(framework, "everywhere")
    last_moments = dict(zip(disturbed["stops"], disturbed["moments"], strict=False))
    during = [stop for stop in last_moments if stop.startswith("val")]
    assert [last_moments[stop][-1] for stop in during] == during


def test_a_validation_that_swaps_weights_can_be_stopped_from_the_second_on(runs):
    _, disturbed = runs("lightning", "averaging")
    assert [attempt[-1] for attempt in disturbed["moments"][:2]] == ["end 0", "val 1.0"]


@FRAMEWORKS
def test_each_fold_trains(runs, framework):
    undisturbed, _ = runs(framework, "folds")
    prefixes = [moment[:2] for moment in trained(undisturbed["moments"][0])]
    assert prefixes == ["0:"] * 6 + ["1:"] * 6 + ["2:"] * 6


@FRAMEWORKS
def test_another_job_trains_on_from_a_finished_fit_if_given_more_epochs(runs, framework):
    _, disturbed = runs(framework, "more_epochs")
    assert [len(trained(attempt)) for attempt in disturbed["moments"]] == [6, 6]
    assert disturbed["result"]["steps"] == 6


@pytest.mark.parametrize(
    ("framework", "rest"),
    [("lightning", ["train 1.4", "train 1.5"]), ("transformers", ["train 4"] * 2)],
)
def test_on_fewer_ranks_it_goes_on_at_the_same_place_in_the_data(runs, framework, rest):
    _, disturbed = runs(framework, "fewer_ranks")
    assert disturbed["codes"] == [[143, 143], [0]]
    assert trained(disturbed["moments"][1])[:2] == rest


def test_the_older_fsdp_class_resumes_on_another_number_of_ranks(runs):
    _, disturbed = runs("lightning", "more_shards")
    assert disturbed["codes"] == [[143, 143], [0, 0, 0]]
    assert trained(disturbed["moments"][1])[0] == "train 1.0"


@pytest.mark.parametrize(
    ("framework", "first"), [("lightning", "train 1.4"), ("transformers", "train 4")]
)
def test_it_resumes_from_what_the_first_release_saved(runs, framework, first):
    undisturbed, disturbed = runs(framework, "first_release")
    assert disturbed["codes"] == [[0]]
    assert trained(disturbed["moments"][0])[0] == first
    assert disturbed["result"]["steps"] == undisturbed["result"]["steps"]
