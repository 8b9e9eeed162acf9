"""This is the stored form of a checkpoint, which docs/reference/checkpoint-format.md describes."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from burstlane.checkpoint.errors import CheckpointError, DamagedCheckpointError
from burstlane.checkpoint.format.hashes import xxh3_128_hexdigest
from burstlane.model.errors import BurstlaneError
from burstlane.storage.manifests import Manifest
from burstlane.storage.store import Data

FORMAT = "burstlane-checkpoint"
VERSION = 1
CHUNK_BYTES = 4 * 2**20
PACK_BYTES = 16 * 2**20
DATA = "data"
_LAST_TIME = 2.5e11  # No date can be printed much later.

Node = Any  # JSON: a value of the saved state. See `values`.
Shape = tuple[int, ...]


def checksum(data: Data) -> str:
    return xxh3_128_hexdigest(data)


def object_key(fence: int, save: int, rank: int, pack: int | None = None) -> str:
    """Return the key of a rank's part, or of one of its packs.

    A key is never used twice, so deleting an old object can't race with writing a new one.
    """
    return f"{DATA}/{fence}/{save}-{rank}" + (".json" if pack is None else f"-{pack}.pack")


def fence_of(key: str) -> int | None:
    """Return the fence number of an object's writer, or None if the object is not ours."""
    found = re.fullmatch(rf"{DATA}/(\d+)/\d+-\d+(?:\.json|-\d+\.pack)", key)
    return int(found[1]) if found else None


class Chunk(NamedTuple):
    """Says where a piece of an array lies in a pack. A pack is one object in the store."""

    checksum: str
    pack: str
    offset: int
    size: int


class Box(NamedTuple):
    """Describes a rectangular block of an array's elements."""

    start: Shape
    shape: Shape

    @staticmethod
    def whole(shape: Shape) -> Box:
        return Box((0,) * len(shape), shape)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: Box) -> Box:
        start = tuple(map(max, self.start, other.start))
        stop = map(min, self._stop(), other._stop())
        return Box(start, tuple(max(b - a, 0) for a, b in zip(start, stop, strict=True)))

    def slices_in(self, outer: Box) -> tuple[slice, ...]:
        """Return the slices that cut this block out of an array that holds `outer`."""
        spans = zip(self.start, self._stop(), outer.start, strict=True)
        return tuple(slice(start - origin, stop - origin) for start, stop, origin in spans)

    def _stop(self) -> Iterator[int]:
        return (start + size for start, size in zip(self.start, self.shape, strict=True))


@dataclass
class ArrayRecord:
    """Describes an array as one rank knows it, with the block of it that the rank saved."""

    library: str  # torch or numpy
    dtype: str
    itemsize: int
    shape: Shape
    box: Box | None
    group: str | None = None  # Set when ranks share the array: their boxes make up the whole.
    chunks: list[Chunk] = field(default_factory=list)

    @property
    def saved_bytes(self) -> int:
        return self.box.elements * self.itemsize if self.box else 0


@dataclass
class RankPart:
    """Holds one rank's share of a checkpoint: its tree of values and its arrays' records."""

    state: Node
    rng: Node
    arrays: dict[str, ArrayRecord]

    def encode(self) -> bytes:
        arrays = {name: vars(record) for name, record in self.arrays.items()}
        part = {"state": self.state, "rng": self.rng, "arrays": arrays}
        return json.dumps(part, separators=(",", ":"), allow_nan=False).encode()

    @staticmethod
    def decode(data: bytes) -> RankPart:
        part = json.loads(data)
        arrays = {name: _array_record(fields) for name, fields in part["arrays"].items()}
        return RankPart(part["state"], part["rng"], arrays)


@dataclass(frozen=True)
class Summary:
    """Describes a whole checkpoint. It is stored as the body of the checkpoint's manifest."""

    step: int
    time: float
    attempt: int | None
    state_bytes: int
    written_bytes: int
    parts: list[tuple[str, str]]  # By rank: key and checksum.
    objects: dict[str, int]  # Every part and pack that the checkpoint needs, with its size.
    name: str | None = None  # Tells apart the series of checkpoints that share a location.
    fit: dict[str, Any] | None = None  # What a trainer's callback knows the training by.

    def body(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **vars(self)}

    @staticmethod
    def of(manifest: Manifest) -> Summary:
        """Read and check a manifest's body. Refuse one of another format or version."""
        body = manifest.body
        if (body.get("format"), body.get("version")) != (FORMAT, VERSION):
            # This is not damage: falling back would quietly lose work, and tidying would delete it.
            raise CheckpointError(
                f"A checkpoint here has format {body.get('format')!r:.40}, version "
                f"{body.get('version')!r:.20}, but this burstlane reads {FORMAT} version "
                f"{VERSION}. Upgrade burstlane, or use another location."
            )
        with well_formed("The manifest"):
            summary = Summary(
                **{key: body[key] for key in Summary.__dataclass_fields__ if key in body}
            )
            if not isinstance(summary.name or "", str) or not isinstance(summary.fit or {}, dict):
                raise TypeError("its name or its fit is of the wrong type")
            _check_counts(
                summary.step, summary.state_bytes, summary.written_bytes, *summary.objects.values()
            )
            _check_keys(*(key for key, _ in summary.parts), *summary.objects)
            if not (summary.parts and 0 <= summary.time < _LAST_TIME):
                raise ValueError("it has no parts, or no time")
            return summary


@contextmanager
def well_formed(what: str) -> Iterator[None]:
    """Report as damage the errors caused by data that passes its checksum but is malformed."""
    try:
        yield
    except BurstlaneError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, SyntaxError) as error:
        raise DamagedCheckpointError(f"{what} is malformed ({error!r:.200}).") from error


def _check_counts(*values: object) -> None:
    if not all(isinstance(count, int) and 0 <= count < 2**63 for count in values):
        raise ValueError("a count is not a whole number in range")


def _check_keys(*keys: str) -> None:
    if None in map(fence_of, keys):
        raise ValueError("it names an object that is not a checkpoint's")


def _array_record(fields: dict[str, Any]) -> ArrayRecord:
    """Build an array's record from its JSON, and check that its numbers agree."""
    box = fields["box"]
    record = ArrayRecord(
        fields["library"],
        fields["dtype"],
        fields["itemsize"],
        tuple(fields["shape"]),
        box and Box(tuple(box[0]), tuple(box[1])),
        fields["group"],
        [Chunk(*chunk) for chunk in fields["chunks"]],
    )
    for chunk in record.chunks:
        _check_counts(chunk.offset, chunk.size)
        _check_keys(chunk.pack)
        if not isinstance(chunk.checksum, str):
            raise TypeError("a checksum is not text")
    _check_counts(record.itemsize, *record.shape, *(n for side in record.box or () for n in side))
    if sum(chunk.size for chunk in record.chunks) != record.saved_bytes:
        raise ValueError("an array's chunks don't add up to its size")
    return record
