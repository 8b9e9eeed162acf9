"""Which saved fit a starting one carries on."""

import pytest

from burstlane.checkpoint.trainers.fits import TrainerFit, choose_name


def fit(run="job#2", position=0, finished=False, epochs=3, **traits):
    traits = {"model": "Net", "numbers": "lr", "data": "a"} | traits
    return TrainerFit(run, position, traits, [epochs, -1], finished)


def earlier(**changes):
    return fit(**{"run": "job#1", **changes})


DONE = {None: earlier(finished=True)}
TWO = {"fit-2": earlier(position=1, data="b"), **DONE}


@pytest.mark.parametrize(
    ("starting", "saved", "name"),
    [
        pytest.param(fit(), {}, None, id="the first"),
        pytest.param(fit(), {None: None}, None, id="saved by the first release"),
        pytest.param(fit(), DONE, None, id="started again after it ended"),
        pytest.param(fit(position=1), {None: fit(finished=True)}, "fit-2", id="the same fit twice"),
        pytest.param(fit(), {None: fit()}, None, id="restarted within an attempt"),
        pytest.param(fit(data="b"), {None: fit()}, "fit-2", id="after a trial that was pruned"),
        pytest.param(fit(data="b"), TWO, "fit-2", id="the finished fold is skipped"),
        pytest.param(fit(data="b"), DONE, "fit-2", id="and the next had saved nothing"),
        pytest.param(fit(epochs=9), DONE, "fit-2", id="or differs only in its length"),
        pytest.param(fit(data="c"), {None: earlier()}, None, id="its data is split at random"),
        pytest.param(fit(numbers="x"), {None: earlier()}, None, id="retried with another rate"),
        pytest.param(fit(position=1, numbers="x"), TWO, "fit-3", id="another trial of a search"),
        pytest.param(fit(model="Other"), {None: earlier()}, "fit-2", id="another model"),
        pytest.param(fit("next#3", epochs=9, numbers="x"), DONE, None, id="a job trains on"),
    ],
)
def test_a_fit_finds_its_own_checkpoints_and_no_others(starting, saved, name):
    assert choose_name(starting, saved) == name


@pytest.mark.torch
def test_traits_tell_folds_apart_without_reading_an_item(torch):
    from burstlane.checkpoint.trainers.traits import traits_of

    class Files(torch.utils.data.Dataset):
        def __init__(self, folder):
            self.paths = [f"{folder}/{number}.png" for number in range(1000)]

        def __getitem__(self, index):
            raise AssertionError

    def data(folder, fold):
        rows = [row for row in range(1000) if row // 100 != fold]
        return traits_of(torch.nn.ReLU(), torch.utils.data.Subset(Files(folder), rows), {})["data"]

    assert len({data("/home", fold) for fold in range(10)}) == 10
    assert data("/home", 3) == data("/cloud", 3)
