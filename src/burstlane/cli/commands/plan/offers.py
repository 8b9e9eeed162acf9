"""The `offers` command compares the clouds' prices. It needs no server and no config."""

import time
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

from burstlane.cli import embedded
from burstlane.cli.output import note, plain, print_json, print_table
from burstlane.clouds.catalog.book import PriceBook
from burstlane.clouds.catalog.offers import is_allowed
from burstlane.clouds.catalog.quotes import MARKETS, Quote, micros_of, usd_rate
from burstlane.clouds.catalog.types import InstanceType
from burstlane.clouds.registry import country_of, real_providers
from burstlane.model.config.config import Config
from burstlane.model.config.pools import PricedPool
from burstlane.model.config.prices import PriceSettings
from burstlane.model.errors import InputError, near_miss
from burstlane.model.gpus import Gpus, parse_gpus
from burstlane.model.money import decimal_string, format_money, to_micros
from burstlane.model.providers.managed import ManagedPool
from burstlane.model.providers.sandbox import SANDBOX, SandboxPool
from burstlane.model.tiers import OPEN
from burstlane.model.units import format_duration
from burstlane.operations.config_file import read_config

Row = dict[str, Any]


def offers_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--gpus",
        metavar="G",
        help="show only types with at least these GPUs, like H100:8; 0 shows CPU types",
    )
    parser.add_argument("--tier", metavar="T", help="show only the regions that this tier allows")
    clouds = (*real_providers(), SANDBOX.name)
    parser.add_argument("--cloud", choices=clouds, help="show only this cloud")
    parser.add_argument("--region", action="append", help="show only this region; may be repeated")
    parser.add_argument("--market", choices=MARKETS, help="show only this market")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prices", metavar="FILE", help="compare only the prices in this CSV file")
    source.add_argument(
        "--refresh", action="store_true", help="ask the clouds' price APIs for today's prices"
    )
    parser.add_argument(
        "-c", "--config", metavar="FILE", help="the config whose pools, tiers and currency are used"
    )


def offers(args: Namespace) -> None:
    """Print the offers that pass the filters, the cheapest first."""
    home = embedded.own_home()
    config = read_config(embedded.config_file(home, args.config))
    wanted = None if args.gpus is None else parse_gpus(args.gpus)
    if args.tier is not None and args.tier not in config.tier_names:
        known = near_miss(args.tier, config.tier_names)
        raise InputError(f"There is no tier {args.tier[:60]!r}. {known}")
    is_shown = _place_filter(args, config)
    if args.prices is not None:
        book = PriceBook(PriceSettings(file=args.prices or "."), home.path)
        quotes, rows = book.negotiated(), []
    else:
        book = PriceBook(config.prices, home.path)
        _update(book, config, args, is_shown)
        quotes, rows = book.quotes(), list(_spelt_out_rows(config, args))
    rows += _cloud_rows(
        book, config, [quote for quote in quotes if is_shown(quote.cloud, quote.region)]
    )
    fitting = [
        row for row in rows if _fits(row["gpus"], wanted) and args.market in (None, row["market"])
    ]
    fitting.sort(key=lambda row: (row["price"], row["cloud"], row["region"], row["type"]))
    if args.json:
        print_json([_as_json(row, config.currency) for row in fitting])
    elif fitting:
        _print(fitting, config.currency)
    priced = {row["region"] for row in rows}
    wanted_regions = {*(args.region or ()), *_pool_regions(config, is_shown)}
    for region in sorted(wanted_regions - priced) if args.prices is None else ():
        note(f"No price is known for {region}. Try --refresh --region {region}, or --prices FILE.")
    if not fitting:
        models = sorted({row["gpus"].model for row in rows} - {None})
        there = f" The GPUs with a price there: {plain(', '.join(models))}." * bool(models)
        note(f"No offer with a price matches.{there} Try --refresh, or --prices FILE.")


def _place_filter(args: Namespace, config: Config) -> Callable[[str, str], bool]:
    """Check `--region`, and return a function that says whether a cloud's region is shown."""
    known = {region for provider in real_providers().values() for region in provider.regions}
    known |= {pool.region or name for name, pool in config.pools.items() if not pool.owned}
    for region in set(args.region or ()) - known:
        raise InputError(f"There is no region {region[:60]!r}. {near_miss(region, known)}")

    def is_shown(cloud: str, region: str) -> bool:
        if args.cloud not in (None, cloud) or region not in (args.region or [region]):
            return False
        country, pools = country_of(cloud, region), [None, *_pools_at(config, cloud, region)]
        return args.tier is None or any(
            config.inside(args.tier, country, False, pool) for pool in pools
        )

    return is_shown


def _pool_regions(config: Config, is_shown: Callable[[str, str], bool]) -> list[str]:
    return [region for cloud, region in _pool_places(config) if is_shown(cloud, region)]


def _pool_places(config: Config) -> set[tuple[str, str]]:
    """Return the cloud and region of each pool whose provider says what its regions are."""
    pools = config.pools_of(PricedPool).values()
    return {(pool.vendor, pool.region) for pool in pools if pool.region and pool.provider.regions}


def _pools_at(config: Config, cloud: str, region: str) -> list[str]:
    return [
        name for name, pool in config.pools.items() if (pool.cloud, pool.region) == (cloud, region)
    ]


def _update(
    book: PriceBook, config: Config, args: Namespace, is_shown: Callable[[str, str], bool]
) -> None:
    """Fetch prices for the pools' regions.

    With `--refresh`, also fetch those that are named, lie in the tier, or already have a price.
    """
    clouds, places = real_providers(), _pool_places(config)
    asked = [args.cloud] if args.cloud in clouds else {cloud for cloud, _ in places} or clouds
    if args.refresh and args.region:
        places = {(cloud, region) for cloud in clouds for region in clouds[cloud].regions}
    elif args.refresh and args.tier not in (None, OPEN):
        places |= {(cloud, region) for cloud in asked for region in clouds[cloud].regions}
    elif args.refresh and (args.cloud or not places):
        places |= {
            (quote.cloud, quote.region)
            for quote in book.quotes()
            if country_of(quote.cloud, quote.region)
        }
    for cloud in clouds if args.refresh or config.prices.api else ():
        if regions := sorted(
            region for provider, region in places if provider == cloud and is_shown(cloud, region)
        ):
            for problem in book.update(cloud, regions, force=args.refresh):
                note(f"warning: {plain(problem)}")


def _cloud_rows(book: PriceBook, config: Config, quotes: list[Quote]) -> Iterator[Row]:
    """Yield a row for each instance type and market in a region, at its cheapest zone's price."""
    if not (quotes and _has_rate(config)):
        return
    rate = usd_rate(config)
    types = {cloud: book.types(cloud) for cloud in {quote.cloud for quote in quotes}}
    by_zone = defaultdict(list)
    for quote in quotes:
        by_zone[quote.cloud, quote.region, quote.type, quote.market].append(quote)
    for (cloud, region, name, market), zones in by_zone.items():
        best = min(zones, key=lambda quote: (quote.usd, quote.zone))
        if kind := types[cloud].get(name):
            sellers = (
                pool_name
                for pool_name, settings in config.pools_of(PricedPool).items()
                if (settings.vendor, settings.region) == (cloud, region)
                if is_allowed(name, settings.types) and market in settings.markets
            )
            pool = next(sellers, None)
            place = (cloud, region, country_of(cloud, region), best.zone or None, pool)
            yield _row(place, name, kind, market, micros_of(best, rate), best.source, best.as_of)


def _has_rate(config: Config) -> bool:
    """Return whether dollars can be converted. Without a rate, a sandbox's offers are
    still listed.
    """
    try:
        usd_rate(config)
    except InputError as error:
        if not config.pools_of(SandboxPool):
            raise
        note(f"warning: {error}")
        return False
    return True


def _spelt_out_rows(config: Config, args: Namespace) -> Iterator[Row]:
    """Yield the offers that the config spells out: a sandbox's, or a custom cluster's."""
    for name, pool in config.pools.items():
        if not isinstance(pool, SandboxPool | ManagedPool):
            continue
        region = pool.region or name
        if args.cloud not in (None, pool.cloud) or region not in (args.region or [region]):
            continue
        for offer in () if args.tier and config.tiers_broken([args.tier], name) else pool.offers:
            kind = InstanceType(offer.gpus, round(offer.cpus), offer.memory)
            place = (pool.cloud, region, pool.country, None, name)
            for market, price in zip(MARKETS, (offer.on_demand, offer.spot), strict=True):
                if price is not None:
                    yield _row(place, offer.type, kind, market, to_micros(price), "config", None)


def _row(
    place: tuple[str | None, ...],
    name: str,
    kind: InstanceType,
    market: str,
    price: int,
    source: str,
    as_of: float | None,
) -> Row:
    """Return one offer's row. `place` is its cloud, region, country, zone and pool."""
    row: Row = dict(zip(("cloud", "region", "country", "zone", "pool"), place, strict=True))
    row |= {"type": name, "gpus": kind.gpus, "cpus": kind.cpus or None}
    row |= {"memory": kind.memory or None, "market": market, "price": price}
    return row | {"source": source, "as_of": as_of}


def _fits(has: Gpus, wanted: Gpus | None) -> bool:
    if wanted is None or not wanted.number:
        return wanted is None or not has.number
    has_memory = has.memory >= (wanted.memory_gb or 0) * 2**30
    return has.number >= wanted.number and wanted.model in (None, has.model) and has_memory


def _as_json(row: Row, currency: str) -> Row:
    gpus, as_of = row["gpus"], row["as_of"]
    return row | {
        "gpus": str(gpus),
        "price": decimal_string(row["price"]),
        "price_per_gpu": decimal_string(row["price"] / gpus.number) if gpus.number else None,
        "currency": currency,
        "as_of": as_of and datetime.fromtimestamp(as_of, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "age_s": as_of and max(round(time.time() - as_of), 0),
    }


def _print(rows: list[Row], currency: str) -> None:
    """Print the offers as a table."""

    def cells(row: Row) -> list[object]:
        shown = _as_json(row, currency)
        prices = [
            shown[key] and format_money(shown[key], currency) for key in ("price", "price_per_gpu")
        ]
        age = None if shown["age_s"] is None else format_duration(max(shown["age_s"], 1))
        place = [shown["cloud"], shown["zone"] or shown["region"], shown["country"], shown["pool"]]
        return [
            *place,
            shown["type"],
            shown["gpus"],
            shown["cpus"],
            shown["market"],
            *prices,
            shown["source"],
            age,
        ]

    header = "CLOUD,REGION,COUNTRY,POOL,TYPE,GPUS,CPUS,MARKET,AN HOUR,A GPU,FROM,AGE"
    print_table(header.split(","), map(cells, rows))
    if any(row["source"] == "built-in" for row in rows):
        note("Built-in prices are old list prices for a few regions. --refresh asks for today's.")
