"""Holds what the SkyPilot and dstack converters share."""

import re
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from burstlane.model.errors import InputError
from burstlane.model.workload.remote import parse_remote_url
from burstlane.model.workload.spec import plain_name, variable_suffix
from burstlane.model.yaml.tree import KeyPath, Tree

PLACEMENT = (
    "lanes and tiers choose the place. If this kept data in a region, give the workload a `tier`"
)
DATA = "declare the data as a dataset, or list a mounted folder under `paths`"
PRICE = "burstlane takes the least expected cost; `max_cost` caps the whole workload's"
# A line for each node. Scripts take the first for the head and count the rest, which never resolve.
ADDRESS_LINES = "$(echo $MASTER_ADDR; for i in $(seq 2 $NNODES); do echo node-$i.invalid; done)"
# The makers and models of Google's, Amazon's, Intel's and Tenstorrent's own accelerators.
_NOT_A_GPU = re.compile(
    r"(?i)tpu|google|v[2-9](?:[ep]|lite(?:pod)?)?(?:-\d+)?$|trainium|inferentia|trn\d|inf\d"
    r"|intel|gaudi|tenstorrent|tt(?:-|$)|n(?:150|300)|p(?:100a|150|300)"
)
_CREDENTIAL = re.compile(
    r"(?i)(.*_)?((HF|HUB|ACCESS|AUTH|API|GH|GITHUB|SESSION)_TOKEN|(API|ACCESS)_KEY|SECRET|PASSWORD)"
)


class ImportedFile:
    """Another tool's file, which remembers the keys that have been dealt with.

    Every key ends up either converted or named in a note, so none is lost unseen.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._taken: set[KeyPath] = set()
        self._notes: list[str] = []

    def peek(self, *path: str | int) -> Any:
        """Return the value at a path, or None, without marking it as dealt with."""
        value = self._tree.data
        for part in path:
            if isinstance(value, dict):
                value = value.get(part)
            elif isinstance(value, list) and isinstance(part, int) and part < len(value):
                value = value[part]
            else:
                return None
        return value

    def take(self, *path: str | int) -> Any:
        """Return the value at a path, or None, and mark it as dealt with."""
        self._taken.add(path)
        return self.peek(*path)

    def text(self, *path: str | int, read: Callable[[str], Any] = str) -> Any:
        """Take a single value, parsed by `read`. One that can't be parsed is noted and left out."""
        if not isinstance(value := self.peek(*path), str):
            return None
        try:
            result = read(value)
        except ValueError as error:
            reason = str(error).rstrip(".") if isinstance(error, InputError) else "it can't be read"
            self.drop(path, reason)
            return None
        self._taken.add(path)
        return result

    def texts(self, *path: str | int) -> list[str]:
        """Take one value or a list of them, and return a list."""
        items = value if isinstance(value := self.peek(*path), list) else [value]
        if not all(isinstance(item, str) for item in items):
            return []
        self._taken.add(path)
        return items

    def name(self) -> str | None:
        name: str | None = self.text("name", read=plain_name)
        return name

    def drop(self, path: KeyPath, reason: str) -> None:
        """Note that a key is not carried over, if the file has it and nothing has taken it."""
        if path not in self._taken and self.take(*path) is not None:
            self.note(path, f"not carried over: {reason}")

    def drop_each(self, reasons: Mapping[str, str], below: KeyPath = ()) -> None:
        """Drop many keys. Each key of `reasons` names one or more, with spaces between."""
        for keys, reason in reasons.items():
            for key in keys.split():
                self.drop((*below, key), reason)

    def note(self, path: KeyPath, remark: str) -> None:
        self._notes.append(self._tree.error(path, f"{remark}."))

    def refuse(self, path: KeyPath, problem: str) -> InputError:
        """Return an error that points at the key's line."""
        return InputError(self._tree.error(path, problem))

    def notes(self) -> list[str]:
        """Return all the notes. Call it last, as it adds one for each key that nothing took."""
        for path in list(self._untouched((), self._tree.data)):
            self.drop(path, "burstlane has no such setting")
        return self._notes

    def _untouched(self, path: KeyPath, value: Any) -> Iterator[KeyPath]:
        if path in self._taken:
            return
        if isinstance(value, dict | list) and any(
            taken[: len(path)] == path for taken in self._taken
        ):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self._untouched((*path, key), item)
        else:
            yield path


def environment(
    source: ImportedFile, key: str, given: Mapping[str, Any], secrets: Iterable[str], serves: bool
) -> dict[str, Any]:
    """Sort variables into `env` and `secrets`.

    A variable with no value had to be given on the command line, as tokens are, so it becomes a
    secret.
    """
    env, names = {}, list(secrets)
    for name, value in given.items():
        if name == "CUDA_VISIBLE_DEVICES" or (serves and name == "PORT"):
            source.note((key,), f"not carried over: burstlane sets ${name} itself")
        elif value is None or _CREDENTIAL.fullmatch(name):  # `env` is shown, and is in backups.
            names.append(name)
        else:
            env[name] = value
    if names := list(dict.fromkeys(names)):
        wanted = ", ".join(names)
        source.note((key,), f"no value is copied for these. Use `burstlane secret set`: {wanted}")
    return {"env": env, "secrets": names}


def with_variables(
    source: ImportedFile, run: str, prefix: str, ours: Mapping[str, str], given: Collection[str]
) -> str:
    """Set all the other tool's variables from ours, as any script in the folder may read them.

    `given` has the names that the file itself defines.
    """
    used = set(re.findall(rf"\b{prefix}[A-Z_]+", run))
    for name in sorted(used - ours.keys() - set(given)):
        source.note((), f"${name} is not set here. The manual's page on jobs lists what is")
    return "".join(f'export {name}="{value}"\n' for name, value in ours.items()) + run


def check_use_of_addresses(source: ImportedFile, path: KeyPath, run: str, variable: str) -> None:
    """Refuse a script that needs every node's address. A gang is told only the first's."""
    limit = f"only the first line of ${variable} is a node's address"
    for line in run.splitlines():
        if variable in line.partition(" #")[0] and not re.search(r"^\s*#|\b(head|wc)\b", line):
            raise source.refuse(path, f"{limit}. Have the nodes meet at $MASTER_ADDR instead.")
    source.note(path, limit)


def mounts_as_inputs(
    source: ImportedFile, mounts: Iterable[tuple[KeyPath, str, str]]
) -> tuple[dict[str, str], str, dict[str, str]]:
    """Return `inputs` for mounts that are given as a key, a place and a URL.

    Also return the lines that link those in the working folder, and the others' variables by place.
    """
    inputs, lines, moved = dict[str, str](), "", {}
    for at, place, url in mounts:
        try:
            url = str(parse_remote_url(url))
        except InputError:
            source.drop(at, DATA)
            continue
        name = plain_name(PurePosixPath(place).name)[:50]
        while variable_suffix(name) in ("DIR", *map(variable_suffix, inputs)):
            name += "-2"
        inputs[name] = url
        source.take(*at)
        variable = f"$BURSTLANE_INPUT_{variable_suffix(name)}"
        source.note(at, f"it is fetched to {variable}, and what is written there is not kept")
        if place.startswith(("/", "~")):
            moved[place] = f"${{{variable[1:]}}}"
        else:
            link = shlex.quote(str(PurePosixPath(place)))
            folder = shlex.quote(str(PurePosixPath(place).parent))
            lines += f'mkdir -p {folder} && ln -sfn "{variable}" {link} || exit\n'
    return inputs, lines, moved


def with_mounts_moved(
    source: ImportedFile, text: str, places: Mapping[str, str], at: KeyPath
) -> str:
    """Put variables in place of these absolute paths, which a job that is not root can't make."""
    for place in sorted(places, key=len, reverse=True):
        mention = rf"(?<![\w./~}}-]){re.escape(place.rstrip('/'))}(?![\w.-])"
        if re.search(rf"'[^'\n]*{mention}[^'\n]*'", text):
            source.note(at, f"{place} is in single quotes. Use double quotes for {places[place]}")
        text, count = re.subn(mention, places[place], text)
        where = "became" if count else "is not in the command. Have the scripts read"
        source.note(at, f"{place} {where} {places[place]}")
    return text


def note_ports(source: ImportedFile, *at: str) -> None:
    """Say how a job's ports are reached. A key is not needed for that."""
    if ports := [port.rpartition(":")[2] for port in source.texts(*at)]:
        first = ports[0].partition("-")[0]
        source.note(at, f"no port is opened. Reach one with `burstlane forward NAME {first}`")


def refuse_other_devices(source: ImportedFile, path: KeyPath, names: Iterable[str]) -> None:
    """Refuse an accelerator that is no GPU: leaving it out would change what the job is."""
    for name in filter(_NOT_A_GPU.match, names):
        problem = f"burstlane does not rent TPUs or the like, such as {name[:60]}. Name a GPU."
        raise source.refuse(path, problem)


def least(value: str) -> str:
    """Return the lower end of a range such as `4+`, `2..8` or `16GB..`, with its unit."""
    low, dots, high = value.strip().removesuffix("+").partition("..")
    if dots and not low:
        raise InputError("burstlane asks for a least amount, not a most")
    if re.fullmatch(r"[\d.]+", low := low.strip()):
        low += high.strip().lstrip("0123456789.")
    return low


def least_gib(value: str) -> str:
    """Return the lower end of a size. Both tools take a bare number for GB, and mean GiB."""
    found = re.fullmatch(r"([\d.]+)\s*(?:([KMGTP])I?B?)?", least(value).upper())
    if not found:
        raise InputError("write an amount such as 64GiB")
    return f"{found[1]}{found[2] or 'G'}iB"


def is_true(value: str) -> bool:
    return value.lower() in ("true", "yes", "on")


def listening_on_our_port(source: ImportedFile, path: KeyPath, port: str, run: str) -> str:
    """Return the command with its fixed port replaced by $PORT.

    Several replicas may share a node, so each has to listen on a port of its own.
    """
    number = rf"{re.escape(port)}\b"
    listens = r"--?(?:[\w-]*port|p)[ =]+|PORT=|http\.server +|0\.0\.0\.0:"
    changed, count = re.subn(f"({listens}){number}", r"\1$PORT", run)
    if count:
        changed = re.sub(rf"(localhost:|127\.0\.0\.1:){number}", r"\1$PORT", changed)
        source.note(path, f"port {port} became $PORT in the command")
    elif not re.search(r"\$\{?PORT\b", run):
        source.note(path, f"make the command listen on $PORT instead of {port}")
    return changed
