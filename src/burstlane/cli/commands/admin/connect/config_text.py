"""This module changes the text of a config while its comments and layout stay as they are."""

import io
import re
import textwrap
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import YAMLError

from burstlane.clouds.connector import Keys
from burstlane.model.config.config import DEFAULT_TEAM, Config
from burstlane.model.errors import InputError
from burstlane.model.providers.sandbox import SandboxPool
from burstlane.model.yaml.documents import only_tree
from burstlane.operations.config_file import config_with_plug_ins

_DEFAULT_LANE = "default"
# `init` limits the wait so that a rehearsal shows a burst soon. With real money, that would keep
# the lane's `delay_cost` from saving any.
_REHEARSAL_LIMIT, _REAL_LIMIT = "1m", "24h"


def merged(keys: Keys, more: Keys) -> dict[str, Any]:
    """Return `keys` with `more` laid over it, section by section."""
    result = dict(keys)
    for key, value in more.items():
        both_sections = isinstance(result.get(key), Mapping) and isinstance(value, Mapping)
        result[key] = merged(result[key], value) if both_sections else value
    return result


def parse_setting(setting: str) -> Keys:
    """Turn `ssh.via=private` into `{"ssh": {"via": "private"}}`."""
    if not (found := re.fullmatch(r"([\w-]+(?:\.[\w-]+){0,3})=(.{1,4000})", setting)):
        raise InputError(f"--set takes KEY=VALUE, such as disk_size=500GB, not {setting[:80]!r}.")
    try:
        value = YAML(typ="safe").load(found[2])
    except (YAMLError, RecursionError):
        raise InputError(f"The value of --set {found[1]} is not YAML. Put it in quotes.") from None
    for key in reversed(found[1].split(".")):
        value = {key: value}
    return dict(value)


class ConfigText:
    """This edits a valid config. Each change is made to `text`, and `parse` validates the
    result.
    """

    def __init__(self, text: str, filename: str) -> None:
        self.text, self.as_read, self._filename = text, text, filename
        self._before = self.parse()
        self._yaml = YAML()
        self._yaml.preserve_quotes, self._yaml.width = True, 4096
        indents = re.findall(r"(?m)^\w[^\n]*:\s*(?:#.*\s*)*\n( *)(- )?(?=\S)", text)
        self._step = next((len(space) for space, dash in indents if space and not dash), 2)
        offset = next((len(space) for space, dash in indents if dash), 2)
        self._yaml.indent(mapping=self._step, sequence=offset + 2, offset=offset)

    def parse(self) -> Config:
        return config_with_plug_ins(only_tree(self.text, self._filename))

    def pool_keys(self, name: str) -> Keys:
        pools = YAML(typ="safe").load(self.text).get("pools", {})
        return dict(next((keys for key, keys in pools.items() if str(key) == name), {}))

    def set_pool(self, name: str, keys: Keys) -> None:
        """Add a pool, or change these keys of one that is there."""
        document = self._load()
        if "pools" not in document:
            home = {"home": {"engine": "local", "on_prem": True}}
            document["pools"] = _styled(home | {name: keys})
        elif name in document["pools"] or document["pools"].fa.flow_style():
            _update(document["pools"], {name: keys})
        else:
            # ruamel.yaml would put it below the comments that lead into the next section.
            lines = self.text.splitlines()
            _, end, indent = _extent(document["pools"], list(document["pools"])[-1], lines)
            added = textwrap.indent(self._dump(_styled({name: keys})), " " * indent).splitlines()
            self.text = "\n".join([*lines[:end], "", *added, *lines[end:], ""])
            return
        self.text = self._dump(document)

    def remove_pool(self, name: str) -> None:
        """Remove a pool, also from the lanes.

        If the default lane is left with no burst pool, it gets the rehearsal pools that are in no
        lane.
        """
        document = self._load()
        in_lanes = {pool for lane in self._before.lanes for pool in lane.pools}
        spare = [pool for pool in self._rehearsal_pools() if pool not in in_lanes]
        for written, lane in zip(document.get("lanes", ()), self._before.lanes, strict=True):
            if name in lane.pools:
                left = [pool for pool in lane.pools if pool != name]
                bursts = any(not self._before.pools[pool].owned for pool in left)
                is_default = written is self._default_lane(document)
                _update(written, {"pools": left + (spare if is_default and not bursts else [])})
                if is_default and spare and not bursts:
                    _swap_limit(written, _REAL_LIMIT, _REHEARSAL_LIMIT)
        if document["pools"].fa.flow_style():
            del document["pools"][name]
            self.text = self._dump(document)
            return
        # ruamel.yaml would drop the comments that follow it, which belong to what comes next.
        self.text = self._dump(document)
        lines = self.text.splitlines()
        start, end, _ = _extent(self._load()["pools"], name, lines)
        start -= not lines[start - 1].strip()
        self.text = "\n".join([*lines[:start], *lines[end:], ""])

    def put_in_default_lane(self, name: str, delay_cost: float) -> None:
        """Let work burst to the pool, in place of any rehearsal pool.

        A lane that is made for the first pool that costs money gets this `delay_cost`.
        """
        config, document, rehearsals = self._before, self._load(), self._rehearsal_pools()
        is_first = all(pool.owned or key in rehearsals for key, pool in config.pools.items())
        if not config.lanes and not rehearsals and not is_first:
            return  # With no lanes, every pool may be used.
        if (lane := self._default_lane(document)) is not None:
            before = next(other for other in config.lanes if other.name == str(lane["name"]))
            kept = [pool for pool in before.pools if pool not in rehearsals]
            _update(lane, {"pools": list(dict.fromkeys([*kept, name]))})
            if len(kept) < len(before.pools):
                _swap_limit(lane, _REHEARSAL_LIMIT, _REAL_LIMIT)
        else:
            # Work that matched no lane could use the owned pools, or with no lanes all of them.
            usable = [key for key, pool in config.pools.items() if pool.owned or not config.lanes]
            pools = [pool for pool in dict.fromkeys([*usable, name]) if pool not in rehearsals]
            taken = any(lane.name == _DEFAULT_LANE for lane in config.lanes)
            lane = _styled({"name": "the-rest" if taken else _DEFAULT_LANE, "pools": pools})
            if is_first:
                lane["delay_cost"] = delay_cost
            lane.fa.set_flow_style()
            document["lanes"] = document.get("lanes") or CommentedSeq()
            document["lanes"].append(lane)
        self.text = self._dump(document)

    def set_budget(self, amount: float) -> None:
        """Set the installation's budget. A lone default team's own would only contradict it."""
        document, teams = self._load(), self._before.teams
        if "budget" in document:
            document["budget"] = amount
        else:
            document.insert(0, "budget", amount, "burst spend per calendar month, for all teams")
        if list(teams) == [DEFAULT_TEAM] and teams[DEFAULT_TEAM].budget is not None:
            document["teams"][DEFAULT_TEAM]["budget"] = amount
        self.text = self._dump(document)

    def _default_lane(self, document: CommentedMap) -> CommentedMap | None:
        """Return the first lane that matches all work."""
        return next((lane for lane in document.get("lanes", ()) if not lane.get("match")), None)

    def _rehearsal_pools(self) -> list[str]:
        return list(self._before.pools_of(SandboxPool))

    def _load(self) -> CommentedMap:
        document = self._yaml.load(self.text)
        assert isinstance(document, CommentedMap)
        return document

    def _dump(self, document: CommentedMap) -> str:
        written = io.StringIO()
        self._yaml.dump(document, written)
        return written.getvalue()


def _styled(value: Any) -> Any:
    """Return a value that is written with its sections as blocks, and its lists on one line."""
    if isinstance(value, Mapping):
        return CommentedMap({key: _styled(inner) for key, inner in value.items()})
    if isinstance(value, list):
        listed = CommentedSeq(map(_styled, value))
        listed.fa.set_flow_style()
        return listed
    return value


def _update(section: CommentedMap, keys: Keys) -> None:
    """Set these keys in a section, leaving alone whatever already has the right value."""
    for key, value in keys.items():
        present = section.get(key)
        if isinstance(present, CommentedMap) and isinstance(value, Mapping):
            _update(present, value)
        elif present == value:
            continue
        elif isinstance(present, CommentedSeq) and isinstance(value, list):
            _update_list(present, value)
        else:
            section[key] = _styled(value)


def _swap_limit(lane: CommentedMap, before: str, after: str) -> None:
    """Change the `max_wait` of a lane with a `delay_cost`, unless its owner has chosen another."""
    if "delay_cost" in lane and lane.get("max_wait") == before:
        lane["max_wait"] = after


def _update_list(written: CommentedSeq, wanted: list[Any]) -> None:
    """Change a list item by item, so that the comments on its lines stay."""
    for index, item in enumerate(wanted[: len(written)]):
        written[index] = item
    written.extend(wanted[len(written) :])
    while len(written) > len(wanted):
        written.pop()


def _extent(pools: CommentedMap, name: str, lines: list[str]) -> tuple[int, int, int]:
    """Return a pool's first line, the line after its last, and how far its name is indented."""
    start, indent = pools.lc.key(name)
    end = start + 1
    for number, line in enumerate(lines[start + 1 :], start + 1):
        is_inside = len(line) - len(line.lstrip()) > indent or line.lstrip().startswith(("}", "]"))
        if line.strip() and is_inside:
            end = number + 1
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    return start, end, indent
