"""A pool's offers and its egress prices, with no API."""

from decimal import Decimal
from unittest import mock

import pytest

from burstlane.clouds.catalog.offers import priced_offers
from burstlane.clouds.catalog.price_files import read_all_prices, read_prices
from burstlane.clouds.catalog.quotes import built_in_quotes
from burstlane.clouds.catalog.types import known_types
from burstlane.clouds.registry import country_of
from burstlane.model.config.config import Config, Dataset
from burstlane.model.errors import InputError
from burstlane.model.providers.egress import egress_per_gb
from burstlane.operations.config_file import read_config
from tests.support.parts import shared
from tests.support.policy import Rehearsal, burst, home, offer
from tests.support.pools import passing_for, pool_of

HEADER = "cloud,region,instance_type,gpu_model,gpu_count,vcpus,memory_gib,on_demand_usd_h\n"


def config_of(prices=None, **london):
    places = {"london": "aws eu-west-2", "twin": "aws eu-west-2", "dublin": "aws eu-west-1"}
    pools = {"home": {"engine": "slurm", "egress_per_gb": 0.01}}
    for name, place in (places | {"uk": "azure uksouth"}).items():
        pools[name] = dict(zip(("cloud", "region"), place.split(), strict=True), max_gpus=8)
    pools["london"] |= london
    top = {"currency": "GBP", "usd_rate": 0.5, "prices": {"api": False} | (prices or {})}
    return Config.model_validate(top | {"pools": pools})


def offers(folder, config, zones=("a",), **options):
    return priced_offers("london", config, folder, zones=zones, **options)


def test_the_built_in_prices_are_the_public_ones():
    public = {
        (listed.cloud, listed.region, listed.type): listed
        for listed in read_prices(shared("data/prices"))
    }
    for quote in built_in_quotes():
        assert country_of(quote.cloud, quote.region) and quote.as_of
        if known_types(quote.cloud)[quote.type].gpus.number:
            row = public[quote.cloud, quote.region, quote.type]
            assert quote.usd == (row.spot if quote.market == "spot" else row.on_demand)


def test_every_region_with_a_public_price_has_it_built_in():
    public = {(row.cloud, row.region) for row in read_prices(shared("data/prices"))}
    assert public <= {(quote.cloud, quote.region) for quote in built_in_quotes()}


def test_what_has_no_price_is_no_offer(tmp_path):
    found = offers(tmp_path, config_of(), zones={"g5.xlarge": "ab", "m5.large": "a"})
    assert [(each_offer.type, each_offer.market, each_offer.zone) for each_offer in found] == [
        ("g5.xlarge", "spot", "a"),
        ("g5.xlarge", "spot", "b"),
    ]
    assert (found[0].shape.gpu_model, found[0].shape.millicpus) == ("A10G", 4000)


def test_a_file_adds_types_and_prices_in_the_configs_currency(tmp_path):
    rows = "aws,eu-west-2,c8.new,,0,2,4,0.2\naws,eu-west-2,c8.vague,,0,,,1\n"
    (tmp_path / "p.csv").write_text(HEADER + rows)
    (offer,) = offers(tmp_path, config_of({"file": str(tmp_path / "p.csv")}), types=["c8.*"])
    assert (offer.type, offer.price, offer.shape.gpus) == ("c8.new", 100_000, 0)
    with pytest.raises(InputError, match="no instance with GPUs"):
        read_prices(tmp_path / "p.csv")


def test_the_disk_has_its_own_price(tmp_path):
    plain = {"disk_size": "73GiB", "disk_throughput": "125MiB/s", "public_address": False}
    assert offers(tmp_path, config_of(**plain))[0].disk_price == 4000
    assert offers(tmp_path, config_of({"disks": {"aws": 0}}, **plain))[0].disk_price == 0
    public = config_of(**plain | {"public_address": True})
    assert offers(tmp_path, public)[0].disk_price == 4000 + 2500


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("aws,eu-west-2,g5.xlrage,,,,,1", "line 2: g5.xlrage is not a type"),
        ("aws,eu-west-2,g9.new,,1,4,16,1", "line 2: `gpu_model` is empty"),
        ("azure,uksouth,x' or 1,T4,1,4,16,1", "line 2: `instance_type` is"),
    ],
)
def test_refusals(tmp_path, row, message):
    (tmp_path / "p.csv").write_text(HEADER + row)
    with pytest.raises(InputError, match=message):
        read_all_prices(tmp_path / "p.csv")


@pytest.mark.parametrize(
    ("london", "source", "destination", "price"),
    [
        ({}, "london", "twin", "0"),
        ({}, "london", "dublin", "0.01"),
        ({}, "london", "uk", "0.045"),
        ({}, "london", "home", "0.045"),
        ({}, "uk", "london", "0.0435"),
        ({}, "home", "london", "0.01"),
        ({"egress_per_gb": 0}, "london", "home", "0"),
        ({"egress_to": {"home": 0.016}}, "london", "home", "0.016"),
        ({"egress_to": {"home": 0.016}}, "london", "uk", "0.045"),
    ],
)
def test_egress_depends_on_both_ends(london, source, destination, price):
    assert egress_per_gb(config_of(**london), source, destination) == Decimal(price)


def test_placement_counts_the_list_price_of_leaving_a_cloud():
    def pool(cloud, region, price):
        stock = offer(spot=None, on_demand=price)
        sandbox = pool_of(**burst(stock, bandwidth="1000TB/s", boot_time=0))
        return passing_for(sandbox, cloud, region=region, joins="home")

    pools = {"data": pool("aws", "eu-west-2", 9), "near": pool("aws", "eu-west-1", 3)}
    pools |= {"far": pool("azure", "uksouth", 1), "home": pool_of(**home(gpus=0))}
    config = Config.model_construct(
        pools=pools,
        datasets={"d": Dataset(tier="open", size="500GB", copies={"data": "/d"})},
    )
    with mock.patch.object(Config, "model_validate", return_value=config):
        rehearsal = Rehearsal()  # A local home, which only a rehearsal lets a real cloud join.
    rehearsal.submit("job", datasets="d", duration="2h")
    costs = [
        rehearsal.option("job", name, "on-demand").expected_cost / 1e6 for name in list(pools)[:3]
    ]
    assert costs == pytest.approx([18, 6 + 10, 2 + 45], abs=0.01)
    assert rehearsal.places("job") == [("near", "on-demand")]


def test_a_type_that_matches_nothing_is_refused_until_the_price_file_describes_it(tmp_path):
    file = tmp_path / "burstlane.yaml"
    london = "{cloud: aws, region: eu-west-2, max_gpus: 8, types: [g6e.*, p5.84xlarge]}"
    file.write_text(f"server: {{store: s}}\npools: {{home: {{engine: slurm}}, london: {london}}}\n")
    with pytest.raises(InputError, match=r"london.types: 'p5.84xlarge' .* Did you mean 'p5\."):
        read_config(file)
    (tmp_path / "own.csv").write_text(f"{HEADER}aws,eu-west-2,p5.84xlarge,H100,8,192,2048,20\n")
    file.write_text(f"{file.read_text()}prices: own.csv\n")
    assert read_config(file).pools["london"].types == ("g6e.*", "p5.84xlarge")
