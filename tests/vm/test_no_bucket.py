"""A direct pool with no `store`: all goes through the link, and what comes home is billed."""

from decimal import Decimal

import pytest
import yaml

from tests.support.vm.home import laptop_beside
from tests.support.vm.lab import running_lab

pytestmark = [pytest.mark.vm, pytest.mark.vm_long, pytest.mark.timeout(1800)]

RUN = """
cat $BURSTLANE_DATASET_ROWS/part/rows.csv
head -c 3000000 /dev/urandom > $BURSTLANE_OUTPUT_DIR/model
"""


def test_a_dataset_goes_out_and_the_outputs_are_billed_by_their_real_size():
    with running_lab() as lab, laptop_beside(lab, "aws") as laptop:
        laptop.connect_aws()
        (rows := laptop.folder / "rows/part/rows.csv").parent.mkdir(parents=True)
        rows.write_text("names and addresses")
        file = laptop.folder / "burstlane.yaml"
        config = yaml.safe_load(file.read_text())
        home = next(name for name, pool in config["pools"].items() if "engine" in pool)
        rented = next(pool for pool in config["pools"].values() if pool.get("cloud") == "aws")
        del rented["store"]
        rented["egress_per_gb"] = 100
        config["pools"][home]["country"] = "GB"
        copies = {home: str(laptop.folder / "rows")}
        config["datasets"] = {"rows": {"tier": "uk-only", "size": "1MB", "copies": copies}}
        file.write_text(yaml.safe_dump(config))
        laptop.command("up", "-c", file)

        laptop.submit("job", RUN, gpus=1, datasets=["rows"])
        laptop.wait("job")

        assert laptop.log("job") == "names and addresses"
        laptop.command("outputs", "job", "out")
        assert (laptop.folder / "out/model").stat().st_size == 3_000_000
        assert (
            Decimal("0.3") <= Decimal(laptop.client.cost()["parts"]["transfer"]) < Decimal("0.31")
        )
        assert (laptop.home / "store/datasets").stat().st_mode & 0o777 == 0o700
