"""Cut the built-in GPU tables from a full price list: `python -m scripts.make_price_table FILE`."""

import csv
import sys
from pathlib import Path

CLOUDS = Path(__file__).parents[1] / "src/burstlane/clouds"
SHAPE = ("gpu_model", "gpu_count", "gpu_memory_gb", "vcpus", "memory_gib")
PRICE = ("region", "on_demand_usd_h", "spot_usd_h", "as_of")


def write(name: str, columns: tuple[str, ...], rows: list[dict[str, str]]) -> None:
    """Write these columns of the rows to the table of this name in each cloud's folder."""
    header = ("instance_type", *columns)
    for cloud in {row["cloud"] for row in rows}:
        lines = {tuple(row[column] for column in header) for row in rows if row["cloud"] == cloud}
        with (CLOUDS / cloud / "tables" / name).open("w") as file:
            csv.writer(file, lineterminator="\n").writerows([header, *sorted(lines)])


if __name__ == "__main__":
    listed = list(csv.DictReader(Path(sys.argv[1]).read_text().splitlines()))
    write("gpu-types.csv", SHAPE, listed)
    write("gpu-prices.csv", PRICE, listed)
