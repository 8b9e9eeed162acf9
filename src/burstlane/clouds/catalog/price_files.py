"""This module reads the clouds' prices, listed or negotiated, from a file."""

import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from burstlane.clouds.catalog.types import InstanceType, known_types
from burstlane.clouds.data_files import read_file
from burstlane.formats.tabular.named_rows import Row, read_rows
from burstlane.model.errors import InputError
from burstlane.model.gpus import NO_GPUS

__all__ = ["ListPrice", "read_all_prices", "read_prices"]

_FILE_NAME = "gpu-instances.csv"
_REQUIRED = ("cloud", "region", "instance_type")
_PRICES = ("on_demand_usd_h", "spot_usd_h")
_DETAILS = ("gpu_model", "gpu_count", "gpu_memory_gb", "vcpus", "memory_gib", "as_of")


@dataclass(frozen=True)
class ListPrice:
    """One instance type in one region. None means unknown, never free."""

    cloud: str
    region: str
    type: str
    gpu_model: str
    gpus: int
    gpu_memory_gb: float | None  # of one GPU
    cpus: int | None
    memory_gib: float | None
    on_demand: Decimal | None  # US dollars an hour for the whole instance, as is `spot`
    spot: Decimal | None
    as_of: str  # as the file writes it; empty if it does not say


def read_prices(path: str | Path) -> list[ListPrice]:
    """Return a file's prices for the instance types that have GPUs."""
    if prices := [price for price in read_all_prices(path) if price.gpus]:
        return prices
    raise InputError(f"{path} lists no instance with GPUs. Add a row for one.")


def read_all_prices(path: str | Path) -> list[ListPrice]:
    """Return the prices in a CSV file, or in a folder's gpu-instances.csv."""
    file = Path(path).expanduser()
    if file.is_dir():
        file /= _FILE_NAME
    rows = read_rows(read_file(file), str(file), _REQUIRED, _PRICES + _DETAILS)
    if not rows:
        raise InputError(f"{file} lists no prices. Add a row for each instance type and region.")
    if not any(column in rows[0].cells for column in _PRICES):
        raise InputError(f"{file} has no price column. Add `{_PRICES[0]}`, `{_PRICES[1]}` or both.")
    listed: dict[tuple[str, str, str], tuple[ListPrice, int]] = {}
    for row in rows:
        price = _list_price(row)
        first, line = listed.setdefault((price.cloud, price.region, price.type), (price, row.line))
        if first != price:
            raise row.error(f"{price.type} in {price.region} is also on line {line}. Keep one.")
    return [price for price, _ in listed.values()]


def _list_price(row: Row) -> ListPrice:
    """Read one row. For a type that burstlane knows, it need not say what the machine has."""
    cloud, region, name = _name(row, "cloud"), _name(row, "region"), _name(row, "instance_type")
    cloud = cloud.lower()
    types = known_types(cloud)
    name = next((known for known in types if known.lower() == name.lower()), name)
    usual = types.get(name, InstanceType(NO_GPUS, 0, 0))
    on_demand, spot = (row.number_if_any(column) for column in _PRICES)
    if 0 in (on_demand, spot):
        raise row.error("a price is 0. No instance is free: leave an unknown price empty.")
    if name not in types and row.number_if_any("gpu_count") is None:
        raise row.error(
            f"{name} is not a type that burstlane knows on {cloud}. Check both names, or give its "
            "`gpu_model`, `gpu_count`, `vcpus` and `memory_gib`."
        )

    def stated(column: str, default: float | None, *, whole: bool = False) -> float | None:
        number = row.number_if_any(column)
        return default if number is None else row.count(column) if whole else float(number)

    gpus = int(stated("gpu_count", usual.gpus.number, whole=True) or 0)
    model = row.cells.get("gpu_model") or usual.gpus.model or ""
    if gpus and not model:
        raise row.error("`gpu_model` is empty. Fill it in, or remove the row.")
    cpus = stated("vcpus", usual.cpus or None, whole=True)
    return ListPrice(
        cloud=cloud,
        region=region.lower(),
        type=name,
        gpu_model=model,
        gpus=gpus,
        gpu_memory_gb=stated("gpu_memory_gb", usual.gpus.memory_gb),
        cpus=None if cpus is None else int(cpus),
        memory_gib=stated("memory_gib", usual.memory / 2**30 or None),
        on_demand=on_demand,
        spot=spot,
        as_of=row.cells.get("as_of", ""),
    )


def _name(row: Row, column: str) -> str:
    text = row.text(column)
    if not re.fullmatch(r"\w[\w .+-]{0,99}", text):
        raise row.error(f"`{column}` is {text[:60]!r}. Write the cloud's own name for it.")
    return text
