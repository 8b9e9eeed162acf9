"""What can be saved, and how it comes back."""

import dataclasses
import enum
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from burstlane.checkpoint import Checkpointer
from burstlane.checkpoint.format.layout import CHUNK_BYTES
from burstlane.model.errors import InputError
from tests.support.checkpoints import noise, restore, save, steps


class Counting:
    """Serves as the smallest object with `state_dict` and `load_state_dict`."""

    def __init__(self, count=0):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def round_trip(location, state, into=None):
    save(location, 1, state)
    return restore(location, into).state


def test_an_unused_location_has_nothing_and_is_left_alone(tmp_path):
    assert restore(tmp_path / "new") is None
    assert not (tmp_path / "new").exists()


def test_plain_values_keep_their_types(tmp_path):
    state = {
        "numbers": [1, 1.0, True, -0.0, float("inf"), float("nan"), 2**2000, 1j, Decimal("1.10")],
        "text": ["é\0\ud800", b"\xff", b"x" * 5000, bytearray(b"ab"), bytearray(), Path("a/b")],
        "times": [datetime(2026, 1, 2, tzinfo=UTC), date(2026, 1, 2), timedelta(1, 2, 3)],
        "containers": [(1, (2,)), {1}, frozenset({(1, 2)}), deque([1], 3), range(3), [], {}, ()],
        "mappings": [Counter({5: 2}), OrderedDict(b=1, a=2), {"type": "array", "value": "x"}],
        "scalars": [np.float64(1.5), np.float16(2), np.bool_(True), np.str_("a"), np.str_("")],
        1: "int",
        "1": "text",
        (1, None): None,
    }
    assert repr(round_trip(tmp_path, state)) == repr(state)


@settings(max_examples=20, deadline=None, database=None)
@given(
    array=numpy_strategies.arrays(
        numpy_strategies.scalar_dtypes() | numpy_strategies.array_dtypes(),
        numpy_strategies.array_shapes(min_dims=0, min_side=0),
    ),
    view=st.sampled_from([np.asarray, np.transpose, np.flip]),
)
def test_any_numpy_array_comes_back(tmp_path_factory, array, view):
    array = np.asarray(view(array)) if array.ndim else array
    found = round_trip(tmp_path_factory.mktemp("any"), array)
    assert (found.dtype, found.shape) == (array.dtype, array.shape)
    assert found.tobytes() == array.tobytes()


def test_sizes_around_a_chunk_and_names_that_collide(tmp_path):
    state = {"a.b": noise(CHUNK_BYTES + 1, 1), "a": {"b": noise(CHUNK_BYTES - 1, 2)}}
    state["zeros"] = np.zeros(3 * CHUNK_BYTES, np.uint8)
    np.testing.assert_equal(round_trip(tmp_path, state), state)


def test_tied_arrays_stay_tied_and_equal_ones_stay_apart(tmp_path):
    tied = np.ones(4)
    found = round_trip(tmp_path, [tied, tied, np.ones(4)])
    assert found[0] is found[1]
    assert not np.shares_memory(found[0], found[2])


def test_arrays_tied_only_now_get_their_own_values(tmp_path):
    tied = np.zeros(2)
    found = round_trip(tmp_path, [np.ones(2), np.full(2, 2.0)], into=[tied, tied])
    assert [array.tolist() for array in found] == [[1, 1], [2, 2]]


def test_the_state_may_change_as_soon_as_save_returns(tmp_path):
    state = {"weights": noise(8 * CHUNK_BYTES), "losses": [1.0]}
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state)
        state["weights"][:] = 0
        state["losses"].append(2.0)
    expected = {"weights": noise(8 * CHUNK_BYTES), "losses": [1.0]}
    np.testing.assert_equal(restore(tmp_path).state, expected)


def test_into_fills_live_objects_in_place(tmp_path):
    Phase = enum.Enum("Phase", "WARM HOT")
    Pair = namedtuple("Pair", "low high")

    @dataclasses.dataclass
    class Progress:
        phase: Phase
        best: Pair

    saved = {"w": np.arange(6.0).reshape(2, 3), "c": Counting(7), "losses": [3, 2], "new": 1}
    saved["by_phase"] = {Phase.HOT: 3}
    saved["p"] = Progress(Phase.HOT, Pair(1, 2))
    weights, counting, losses = np.zeros((3, 2)).T, Counting(), []
    progress = Progress(Phase.WARM, Pair(0, 0))
    live = {"w": weights, "c": counting, "losses": losses, "p": progress, "default": 5}
    live["by_phase"] = {Phase.HOT: 0}
    assert round_trip(tmp_path, saved, live) is live
    assert live["by_phase"] == {Phase.HOT: 3}
    assert weights.tolist() == saved["w"].tolist()
    assert (counting.count, losses, progress, progress.best.high) == (7, [3, 2], saved["p"], 2)
    assert (live["new"], live["default"]) == (1, 5)
    assert restore(tmp_path).state["c"] == {"count": 7}


@pytest.mark.parametrize(
    ("live", "complaint"),
    [
        ({"b": np.zeros(4)}, r"state\['b'\].*shape \(4,\).*shape \(3,\)"),
        ({"b": np.zeros(3, np.float32)}, "<f4.*saved as.*<f8"),
        ({"typo": Counting()}, r"state\['typo'\].*nothing was saved"),
        ({"n": np.zeros(1)}, "a plain value was saved"),
        ({"list": [Counting()]}, "1 items, but 2 were saved"),
    ],
)
def test_a_misfit_is_named_and_changes_nothing(tmp_path, live, complaint):
    save(tmp_path, 1, {"a": np.ones(3), "b": np.ones(3), "n": 1, "list": [Counting(), Counting()]})
    live = {"a": np.zeros(3), **live}
    with pytest.raises(InputError, match=complaint):
        restore(tmp_path, live)
    assert not live["a"].any()


def test_into_may_be_a_function_but_no_object_is_passed_over(tmp_path):
    class Holder:
        def __init__(self):
            self.c = Counting()

    save(tmp_path, 1, {"run": {"c": Counting(7)}})
    holder = Holder()
    for into in (holder, {"run": holder}):
        with pytest.raises(InputError, match="Holder"):
            restore(tmp_path, into)
    restore(tmp_path, lambda: {"run": {"c": holder.c}})
    assert holder.c.count == 7


def test_inner_dicts_come_back_exactly(tmp_path):
    live = {"todo": {"a": 1, "b": 1}, "c": Counting(defaultdict(int))}
    round_trip(tmp_path, {"todo": {"b": 1}, "c": Counting(defaultdict(int, x=2))}, live)
    assert live["todo"] == {"b": 1}
    assert (live["c"].count["x"], live["c"].count["new"]) == (2, 0)


def test_every_generator_goes_on_from_where_it_was(tmp_path):
    def generators(seed):
        return [random.Random(seed), np.random.default_rng(seed), np.random.RandomState(seed)]

    def draw(each):
        spawned = each[1].spawn(1)[0].random()
        return (
            [generator.random() for generator in each],
            spawned,
            random.random(),
            np.random.rand(),
        )

    own = generators(1)
    draw(own)
    save(tmp_path, 1, own)
    expected = draw(own)
    assert draw(restore(tmp_path).state) == expected
    live = generators(1)
    restore(tmp_path, list(live))
    assert draw(live) == expected
    found = restore(tmp_path, rng=False)
    assert random.random() != expected[2]
    found.restore_rng()
    assert random.random() == expected[2]


def circular():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        (object(), r"state\['x'\]\[1\], which is a object. Nothing is pickled"),
        (print, "Nothing is pickled"),
        (np.array([{}]), "array of object"),
        (np.ma.masked_array([1]), "masked"),
        ({Counting(): 1}, "as a key"),
        (circular(), "contains itself"),
    ],
)
def test_what_would_need_pickle_is_refused_at_once(tmp_path, value, complaint):
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {})
        with pytest.raises(InputError, match=complaint):
            checkpoints.save(2, {"x": [0, value]})
        checkpoints.save(3, {})
    assert steps(tmp_path) == [3, 1]


@pytest.mark.parametrize("step", [-1, 1.5, None, True, 2**63, {"w": 1}])
def test_a_step_is_a_whole_number(tmp_path, step):
    with pytest.raises(InputError, match="step is"):
        save(tmp_path, step, {})
