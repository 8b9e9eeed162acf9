"""The position in the data resumes exactly, also on another number of ranks."""

import pytest

from burstlane.checkpoint import ResumableBatches, data
from burstlane.model.errors import InputError


def run(batches, epochs=2, stop=None):
    seen = []
    for _ in range(batches.epoch, epochs):
        for indices in batches:
            seen.append(indices)
            if len(seen) == stop:
                return seen
    return seen


@pytest.mark.parametrize(("drop_last", "per_epoch"), [(False, 4), (True, 3)])
def test_it_resumes_after_any_batch(drop_last, per_epoch):
    whole = run(ResumableBatches(10, 3, seed=5, drop_last=drop_last))
    assert len(whole) == 2 * per_epoch == 2 * len(ResumableBatches(10, 3, drop_last=drop_last))
    assert whole[:per_epoch] != whole[per_epoch:]
    for stop in range(1, len(whole) + 1):
        first = ResumableBatches(10, 3, seed=5, drop_last=drop_last)
        second = ResumableBatches(10, 3, seed=6, drop_last=drop_last)
        before = run(first, stop=stop)
        second.load_state_dict(first.state_dict())
        assert before + run(second) == whole


def test_an_epoch_is_seen_once_even_if_the_number_of_ranks_changes(monkeypatch):
    def on_ranks(ranks, state, stop):
        seen = []
        for rank in range(ranks):
            monkeypatch.setattr(data, "place_in_group", lambda rank=rank: (rank, ranks))
            batches = ResumableBatches(21, 2)
            batches.load_state_dict(state)
            seen.append(run(batches, epochs=1, stop=stop))
        assert len({len(rank_batches) for rank_batches in seen}) == 1
        return [
            index for rank_batches in seen for batch in rank_batches for index in batch
        ], batches.state_dict()

    before, state = on_ranks(2, ResumableBatches(21, 2).state_dict(), stop=2)
    after, _ = on_ranks(3, state, stop=None)
    assert set(before + after) == set(range(21))
    assert len(before + after) == 21 + 2  # The last sample, for each of three ranks.


def test_a_position_in_other_data_is_refused():
    with pytest.raises(InputError, match="10 samples"):
        ResumableBatches(11, 2).load_state_dict(ResumableBatches(10, 2).state_dict())
