from decimal import Decimal

import pytest

from burstlane.clouds.catalog.price_files import read_prices
from burstlane.model.errors import InputError
from tests.support.parts import shared

HEADER = "cloud,region,instance_type,gpu_model,gpu_count,on_demand_usd_h,spot_usd_h\n"


def test_the_public_price_list():
    prices = read_prices(shared("data/prices"))
    p5 = next(p for p in prices if (p.type, p.region) == ("p5.48xlarge", "us-east-1"))
    assert (len(prices), p5.gpus, p5.gpu_model) == (1089, 8, "H100")
    assert (p5.on_demand, round(p5.spot, 2)) == (Decimal("55.04"), Decimal("20.74"))
    assert sum(p.cloud == "aws" and p.on_demand is None for p in prices) == 602


def test_a_list_saved_by_a_european_spreadsheet(tmp_path):
    file = tmp_path / "prices.csv"
    file.write_text(HEADER.replace(",", ";") + "AWS;r;a;T4;1;3,060;\naws;r;b;T4;1;;0,5", "utf-16")
    assert [(p.cloud, p.on_demand, p.spot) for p in read_prices(file)] == [
        ("aws", Decimal("3.06"), None),
        ("aws", None, Decimal("0.5")),
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("", "lists no prices"),
        ("aws,r,a,T4,1,0,", "line 2: a price is 0"),
        ("aws,r,a,T4,1,-1,", "line 2: `on_demand_usd_h` is -1"),
        ("aws,r,a,T4,0.5,1,", "line 2: `gpu_count` is 0.5"),
        ("aws,r,a,T4,1,1,\naws,r,a,T4,1,2,", "line 3: a in r is also on line 2"),
    ],
)
def test_refusals(tmp_path, rows, message):
    (tmp_path / "gpu-instances.csv").write_text(HEADER + rows)
    with pytest.raises(InputError, match=message):
        read_prices(tmp_path)
