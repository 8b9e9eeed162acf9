"""This module reads a cloud's bill in the FOCUS format."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple, cast

from burstlane.clouds.registry import real_providers
from burstlane.formats.tabular.named_rows import read_rows
from burstlane.formats.tabular.numerals import plain_number
from burstlane.formats.tabular.tables import squash
from burstlane.model.errors import InputError
from burstlane.model.money import MAX_AMOUNT

# Up to this size a file may have been through a spreadsheet. A larger one is read as a stream.
MAX_TIDIED_BYTES = 16 * 2**20
MAX_ROWS = 50_000_000
_MAX_LINE = 2**20
_REQUIRED = ("BilledCost", "BillingCurrency", "ChargePeriodStart", "Tags")
_OPTIONAL = ("ChargeCategory", "ServiceCategory", "ResourceId", "ProviderName", "HostProviderName")
_NULLS = ("", "null", "none", "n/a", "na", "nan", "\\n")


class Charge(NamedTuple):
    """A charge is one row of a bill."""

    start: float
    cost: Decimal
    currency: str
    category: str  # in lower case, as is all that follows: `usage`, `tax`, `networking`
    cloud: str | None
    resource: str
    tags: dict[str, str]


def read_bill(file: Path) -> Iterator[Charge]:
    """Yield the charges in a CSV file, which may be gzipped."""
    try:
        with file.open("rb") as raw:
            zipped = raw.peek(2)[:2] == b"\x1f\x8b"
            yield from _charges(
                cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if zipped else raw, file
            )
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{file} is cut short or damaged. Download it again.") from None
    except OSError as error:
        raise InputError(f"Can't read {file}: {error.strerror}. Name a FOCUS bill.") from None


def _charges(stream: IO[bytes], file: Path) -> Iterator[Charge]:
    """Yield a bill's charges. A small file is read leniently, and a large one as a strict
    stream.
    """
    opening = stream.read(MAX_TIDIED_BYTES + 1)
    if opening.startswith((b"PAR1", b"PK\x03\x04")):
        raise InputError(f"{file} is Parquet, a workbook or a zip archive. Export the bill as CSV.")
    if len(opening) > MAX_TIDIED_BYTES:
        for line, cells in _streamed(opening + stream.readline(_MAX_LINE), stream, file):
            yield _charge(cells, ".", f"{file}, line {line}")
        return
    rows = read_rows(opening, str(file), _REQUIRED, _OPTIONAL)
    mark = rows[0].table.decimal_mark({row.cells["BilledCost"] for row in rows}) if rows else None
    for row in rows:
        yield _charge(row.cells, mark, row.table.where(row.line))


def _streamed(opening: bytes, rest: IO[bytes], file: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number and the needed cells of each row of a large file."""

    def lines() -> Iterable[str]:
        for source in (io.BytesIO(opening), rest):
            while line := source.readline(_MAX_LINE):
                yield line.decode(errors="replace")

    reader = csv.reader(lines())
    try:
        header = next(reader)
        places = _places(header, file)
        for cells in filter(None, reader):
            if reader.line_num > MAX_ROWS:
                raise InputError(f"{file} has over {MAX_ROWS:,} rows. Filter it by our tags first.")
            if len(cells) != len(header):
                raise csv.Error(f"it has {len(cells)} fields, but there are {len(header)} columns")
            yield reader.line_num, {name: cells[at].strip() for name, at in places.items()}
    except csv.Error as error:
        raise InputError(
            f"{file}, line {reader.line_num}: {error}. Give the file as the cloud wrote it."
        ) from None


def _places(header: Sequence[str], file: Path) -> dict[str, int]:
    """Return the index of each column that is needed."""
    found = {squash(cell): at for at, cell in enumerate(header)}
    if absent := [name for name in _REQUIRED if squash(name) not in found]:
        raise InputError(f"{file} has no `{absent[0]}` column. It needs {', '.join(_REQUIRED)}.")
    return {name: found[squash(name)] for name in (*_REQUIRED, *_OPTIONAL) if squash(name) in found}


def _charge(given: dict[str, str], mark: str | None, where: str) -> Charge:
    """Parse one row. `mark` is the decimal mark, and `where` names the row in an error."""
    cells = {name: cell for name, cell in given.items() if cell.lower() not in _NULLS}
    category = cells.get("ChargeCategory", "usage").lower()
    if category == "usage" and cells.get("ServiceCategory", "").lower() == "networking":
        category = "networking"
    provider = cells.get("HostProviderName", cells.get("ProviderName", "")).lower()
    if not re.fullmatch("[A-Za-z]{3}", currency := cells.get("BillingCurrency", "")):
        raise InputError(f"{where}: `BillingCurrency` is {currency[:20]!r}. Give a code like USD.")
    try:
        return Charge(
            _moment(cells.get("ChargePeriodStart", "")),
            _cost(given["BilledCost"], mark),
            currency.upper(),
            category,
            _cloud_named_in(provider),
            cells.get("ResourceId", "").lower().rpartition("/")[2],
            _tags(cells.get("Tags", "")),
        )
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _cost(cell: str, mark: str | None) -> Decimal:
    text = re.sub("[$£€]", "", cell).replace("\u2212", "-").strip()
    text = f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text
    try:
        cost = Decimal(plain_number(text[:60], mark))
        if abs(cost) <= MAX_AMOUNT and len(text) <= 60:
            return cost
    except (ValueError, ArithmeticError):
        pass
    raise InputError(f"`BilledCost` is {cell[:40]!r}. Write it like 1234.5, up to 10^12.")


@lru_cache(maxsize=4096)
def _moment(cell: str) -> float:
    try:
        moment = datetime.fromisoformat(cell.upper().removesuffix("UTC").strip().replace("/", "-"))
        if 1971 <= moment.year < 3000:
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        pass
    raise InputError(f"`ChargePeriodStart` is {cell[:40]!r}. Write it like 2026-01-31T23:00:00Z.")


@lru_cache(maxsize=4096)
def _tags(cell: str) -> dict[str, str]:
    """Parse tags as labels are written: in lower case, with hyphens, and no prefix like `user:`."""
    try:
        # Azure leaves the braces out of some exports, and BigQuery lists keys and values.
        found = json.loads(cell if cell.startswith(("{", "[")) else f"{{{cell}}}")
        pairs = (
            found.items() if isinstance(found, dict) else [(t["key"], t["value"]) for t in found]
        )
        return {
            re.split("[:/]", key)[-1].lower().replace("_", "-"): str(value).lower()
            for key, value in pairs
        }
    except (ValueError, TypeError, LookupError, RecursionError):
        raise InputError(f'`Tags` is {cell[:40]!r}. Write it like {{"team": "vision"}}.') from None


@lru_cache(maxsize=64)
def _cloud_named_in(publisher: str) -> str | None:
    """Return the cloud that a bill's provider column, in lower case, stands for."""
    for name, provider in real_providers().items():
        if any(word in publisher for word in provider.bill_words or (name,)):
            return name
    return None
