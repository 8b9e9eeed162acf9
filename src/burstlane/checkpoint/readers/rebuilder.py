"""The rebuilder puts a saved tree together again, on its own or into live objects.

`plan` checks that the two fit and changes nothing. It returns a function to be called once every
array has been read and verified, which sets the rest and returns the value.
"""

import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from burstlane.checkpoint.errors import logger
from burstlane.checkpoint.format.layout import ArrayRecord, Node
from burstlane.checkpoint.readers.slots import Slots
from burstlane.checkpoint.state import arrays, rng, statefuls, values
from burstlane.checkpoint.state.array_types import UnsupportedError
from burstlane.checkpoint.state.capture import Path, fields_of, show
from burstlane.model.errors import InputError

Finish = Callable[[], Any]
MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}


class ValueMatch(Enum):
    """Says how closely a live value must match the saved one."""

    OWN = auto()  # The caller's: it is filled, and its arrays must match.
    LAYER = auto()  # A module's: shapes must match, and the module casts.
    HINT = auto()  # In another object's state dict: arrays are filled if they happen to match.


@dataclasses.dataclass
class _SpreadLike:
    """Stands for the state of a parameter in an optimiser that has not yet taken a step."""

    parameter: Any


class Rebuilder:
    """Walks a saved tree beside the live state, and notes where each array is to be read."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots

    def plan(
        self, node: Node, live: Any = None, path: Path = (), rule: ValueMatch = ValueMatch.OWN
    ) -> Finish:
        """Check that `node` fits `live`, and return the function that finishes restoring it."""
        kind = node["type"] if isinstance(node, dict) else None
        if statefuls.is_stateful(live) and rule is ValueMatch.OWN:
            return self._stateful(node["value"] if kind == "stateful" else node, live, path)
        if kind == "stateful":
            return self.plan(node["value"], live, path, rule)
        if kind == "array":
            return self._array(node["value"], live, path, rule)
        if kind in MAPPINGS:
            return self._mapping(node, live, path, rule)
        if isinstance(node, list) or kind in ("tuple", "deque"):
            return self._sequence(node, live, path, rule)
        if kind == "rng":
            state, own = self.plan(node["value"]), live if rule is ValueMatch.OWN else None
            return lambda: rng.restore(node["generator"], state(), own)
        if kind in ("set", "frozenset", "sparse", "long_bytes", "long_bytearray"):
            return self._whole(kind, node["value"], live if rule is ValueMatch.OWN else None)
        _check_replaceable(live, path, rule, "a plain value")
        value = node if kind is None else values.decode(kind, node["value"])
        if kind == "bytearray" and rule is ValueMatch.OWN:
            return lambda: _refill(live, value)
        if isinstance(live, Enum):
            with suppress(ValueError):
                value = type(live)(value)
        return lambda: value

    def _whole(self, kind: str, node: Node, live: Any) -> Finish:
        """Plan a set, a sparse tensor or long bytes, whose parts match no live parts."""
        if kind.startswith("long_"):
            slot = self._slots.add(node)
            make = bytes if kind == "long_bytes" else bytearray
            return lambda: _refill(live, make(slot.value.data))
        items = self.plan(node)
        if kind == "sparse":
            return lambda: arrays.tensors().sparse(*items())
        return lambda: _refill(live, set(items()) if kind == "set" else frozenset(items()))

    def _stateful(self, node: Node, live: Any, path: Path) -> Finish:
        """Plan an object that is restored through its `load_state_dict`."""
        template = statefuls.state_of(live)
        if statefuls.is_module(live):
            _check_keys(node, template, path)
        elif statefuls.is_optimizer(live) and isinstance(template.get("state"), dict):
            _check_groups(node, live, path)
            stand_ins = dict(enumerate(map(_SpreadLike, statefuls.parameters(live))))
            template = {**template, "state": stand_ins | template["state"]}
        state = self.plan(
            node, template, path, ValueMatch.LAYER if statefuls.is_module(live) else ValueMatch.HINT
        )

        def finish() -> Any:
            try:
                statefuls.load(live, state())
            except (RuntimeError, ValueError, KeyError, TypeError) as error:
                raise _misfit(path, f"its load_state_dict refused: {error}") from error
            return live

        return finish

    def _array(self, name: str, live: Any, path: Path, rule: ValueMatch) -> Finish:
        """Plan an array, which is read straight into the live one if their types agree."""
        saved = self._slots.record(name)
        like = live.parameter if isinstance(live, _SpreadLike) else live
        own = _describe(like, path, rule)
        if own and own.shape == saved.shape and own.library == saved.library:
            same_type = own.dtype == saved.dtype
            if rule is ValueMatch.OWN and not same_type:
                raise _misfit(path, f"it is {own.dtype}, but was saved as {saved.dtype}")
            slot = self._slots.add(name, like, in_place=same_type and like is live)
        elif own and rule is not ValueMatch.HINT and 0 not in own.shape:
            shapes = f"{own.library} array of shape {own.shape}, but was saved as a {saved.library}"
            raise _misfit(path, f"it is a {shapes} array of shape {saved.shape}")
        else:
            if not arrays.is_array(live):
                _check_replaceable(live, path, rule, "an array")
            slot = self._slots.add(name)
        return lambda: slot.value

    def _mapping(self, node: Node, live: Any, path: Path, rule: ValueMatch) -> Finish:
        """Plan a dict, or a dataclass or namespace that was saved as one."""
        fields = None if isinstance(live, _SpreadLike) else fields_of(live)
        current: Mapping[Any, Any] = live if isinstance(live, Mapping) else fields or {}
        if not current and fields is None:
            _check_replaceable(live, path, rule, "a dict")
        if rule is ValueMatch.OWN and {"state", "param_groups"} <= current.keys():
            logger.warning(
                "%s is an optimiser's state dict. Filling it does not restore the optimiser: pass "
                "it to load_state_dict or set_state_dict, or put the optimiser in the state.",
                show(path),
            )
        default = live if isinstance(live, _SpreadLike) else None
        members: dict[Any, Any] = {key.value: key for key in current if isinstance(key, Enum)}
        saved: dict[Any, Finish] = {}
        for key_node, item in node["value"]:
            key = self.plan(key_node)()
            key = members.get(key, key)
            saved[key] = self.plan(item, current.get(key, default), (*path, key), rule)
        for key in current.keys() - saved.keys():
            _check_replaceable(current[key], (*path, key), rule, "nothing")
        metadata = self.plan(node.get("metadata"))

        def finish() -> Any:
            """Fill the caller's object in place, or else build a new mapping."""
            items = {key: item() for key, item in saved.items()}
            if rule is ValueMatch.OWN and fields is not None:
                for key in items if hasattr(live, "__dict__") else items.keys() & fields:
                    object.__setattr__(live, key, items[key])  # Also when frozen.
                return live
            if rule is ValueMatch.OWN and isinstance(live, MutableMapping):
                if path:  # At the top, a key that was not saved is a default, and stays.
                    live.clear()
                for key, item in items.items():
                    live[key] = item
                return live
            if isinstance(live, defaultdict):
                return defaultdict(live.default_factory, items)
            mapping = MAPPINGS[node["type"]](items)
            if "metadata" in node and type(mapping) is not dict:
                mapping._metadata = metadata()
            return mapping

        return finish

    def _sequence(self, node: Node, live: Any, path: Path, rule: ValueMatch) -> Finish:
        """Plan a list, a tuple or a deque. Items are paired only if the lengths agree."""
        kind, nodes = ("list", node) if isinstance(node, list) else (node["type"], node["value"])
        current = list(live) if isinstance(live, list | tuple | deque) else []
        if len(current) != len(nodes):  # Such as a history, which has grown.
            if rule is ValueMatch.OWN and any(map(statefuls.is_stateful, current or [live])):
                raise _misfit(path, f"it has {len(current)} items, but {len(nodes)} were saved")
            current = []
        plain = values.all_json(nodes) and values.all_json(current)
        pairs = [] if plain else zip(nodes, current or [None] * len(nodes), strict=True)
        planned = [self.plan(item, own, (*path, i), rule) for i, (item, own) in enumerate(pairs)]

        def finish() -> Any:
            items = list(nodes) if plain else [item() for item in planned]
            if kind == "tuple":
                named = current and hasattr(live, "_make")
                return live._make(items) if named else tuple(items)
            made = items if kind == "list" else deque(items, node["maxlen"])
            return _refill(live if rule is ValueMatch.OWN else None, made)

        return finish


def check_fillable(into: Any) -> None:
    """Refuse an `into` that cannot be changed in place."""
    containers = (MutableMapping, list, tuple, deque, set, bytearray)
    fillable = isinstance(into, containers) or fields_of(into) is not None or _is_live(into)
    if into is not None and not fillable:
        raise _misfit((), f"a {type(into).__qualname__} can't be filled in place")


def _refill(live: Any, made: Any) -> Any:
    """Give `live` the contents of `made` if they are of one kind, or else return `made`."""
    if not isinstance(made, list | deque | set | bytearray) or not isinstance(live, type(made)):
        return made
    target: Any = live
    target.clear()
    (target.update if isinstance(made, set) else target.extend)(made)
    return live


def _describe(live: Any, path: Path, rule: ValueMatch) -> ArrayRecord | None:
    if not arrays.is_array(live):
        return None
    try:
        return arrays.describe(live)[0]
    except UnsupportedError as error:
        if rule is ValueMatch.OWN or getattr(live, "is_meta", False):
            raise _misfit(path, f"it is {error}") from None
        return None  # Such as a lazy layer's, which takes its shape from what it loads.


def _check_keys(node: Node, template: Mapping[str, Any], path: Path) -> None:
    if not isinstance(node, dict) or node["type"] not in MAPPINGS:
        raise _misfit(path, "it is a module, but no state dict was saved there")
    saved = {str(key) for key, _ in node["value"]}
    if differing := sorted(saved ^ template.keys()):
        side = "the checkpoint" if differing[0] in saved else "the module"
        raise _misfit(path, f"{len(differing)} keys differ: only {side} has {differing[0]!r}")


def _check_groups(node: Node, optimizer: Any, path: Path) -> None:
    def entry(mapping: Node, key: str) -> Node:
        return next(item for name, item in mapping["value"] if name == key)

    with suppress(StopIteration, TypeError):  # Laid out otherwise, for the optimiser to judge.
        saved = [len(entry(group, "params")) for group in entry(node, "param_groups")]
        own = [len(group["params"]) for group in optimizer.param_groups]
        if saved != own:
            raise _misfit(path, f"its groups have {own} parameters, but were saved with {saved}")


def _check_replaceable(live: Any, path: Path, rule: ValueMatch, saved: str) -> None:
    """Refuse to replace a live model or array by something else.

    Training must not go on with one that was quietly left as it was.
    """
    if rule is ValueMatch.OWN and _holds_live_objects(live):
        raise _misfit(path, f"it is a {type(live).__qualname__}, but {saved} was saved there")


def _holds_live_objects(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_live_objects, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_live_objects, value))
    return _is_live(value) or any(map(_is_live, getattr(value, "__dict__", {}).values()))


def _is_live(value: Any) -> bool:
    return statefuls.is_stateful(value) or arrays.is_array(value) or bool(rng.kind_of(value))


def _misfit(path: Path, reason: str) -> InputError:
    return InputError(
        f"Can't restore into {show(path)}: {reason}. Build the state as it was when saved, call "
        "restore() without `into` and load what you want, or use a new location."
    )
