"""Settles a plan's prices: the user's own come first, then a price file's, then our list's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from burstlane.clouds import list_prices
from burstlane.clouds.catalog.price_files import ListPrice
from burstlane.model.errors import InputError, near_miss
from burstlane.model.gpus import named_gpus
from burstlane.planner.closed_form import HOURS_PER_MONTH

_USUAL_GPU = "A100"


class SourcedValue(NamedTuple):
    """The value of one setting, with where it came from."""

    value: Any
    source: str
    stated: bool = False  # The user gave it.


def settle_prices(
    known: dict[str, SourcedValue], seen_model: str, prices: Sequence[ListPrice] | None
) -> None:
    """Fill in each price that `known` lacks. `seen_model` is the GPU that the history names."""
    if prices is None and "region" in known:
        raise InputError("A region is chosen from a price file. Add --prices FILE.")
    listed = {_model(name): entry for name, entry in list_prices.LIST_PRICES.items()}
    priced = set(listed) if prices is None else {_model(row.gpu_model) for row in prices}
    known["gpu"] = _choose_gpu(known, seen_model, priced)
    model = _model(known["gpu"].value)
    # Where only the on-demand price is known, the other two follow the list's discounts.
    like = model if model in listed else _model(_USUAL_GPU)
    reference, discount_source = listed[like], f"the {like}'s discount in {list_prices.LIST_SOURCE}"

    spot_ratio = SourcedValue(reference.spot / reference.on_demand, discount_source)
    if "on_demand_price" not in known:
        if model not in priced:
            raise InputError(
                f"There is no price for the {model}, only for {', '.join(sorted(priced))}. "
                "Give --on-demand-price, or another --gpu, or --prices FILE."
            )
        if prices is None:
            dollars, source = reference.on_demand, list_prices.LIST_SOURCE
            spot_ratio = SourcedValue(spot_ratio.value, source)
            discount_source = source
            known.setdefault(
                "cloud_country", SourcedValue(list_prices.LIST_COUNTRY, "the prices' region")
            )
        else:
            row, dollars = _cheapest(prices, model, known)
            source = f"the price file: {row.cloud} {row.type}, {row.region} {row.as_of}".strip()
            if row.spot:
                spot_ratio = SourcedValue(float(row.spot) / row.gpus / dollars, source)
        known["on_demand_price"] = SourcedValue(
            dollars * _usd_rate(known, "on-demand-price"), source
        )
    on_demand = known["on_demand_price"].value

    if "spot_discount" in known:
        spot_ratio = SourcedValue(1 - known["spot_discount"].value, "the spot discount")
    known.setdefault("spot_price", SourcedValue(on_demand * spot_ratio.value, spot_ratio.source))
    known.setdefault(
        "spot_discount", SourcedValue(1 - known["spot_price"].value / on_demand, "the prices")
    )

    if "fleet_cost" in known:
        if "fleet" not in known or not known["fleet"].value:
            raise InputError("The fleet's cost needs its size. Add --fleet N, or `fleet: N`.")
        hourly = known["fleet_cost"].value / known["fleet"].value / HOURS_PER_MONTH
        known["owned_price"] = SourcedValue(hourly, "the fleet's monthly cost", stated=True)
    elif "owned_price" not in known:
        term = known.setdefault("commitment", SourcedValue("3y", "default")).value
        committed = reference.committed_3y if term == "3y" else reference.committed_1y
        price = on_demand * committed / reference.on_demand
        known["owned_price"] = SourcedValue(price, f"{term[0]}-year commitment: {discount_source}")

    if "egress_price" not in known:
        if known["currency"].value == "USD" or "usd_rate" in known:
            price = list_prices.EGRESS_USD_PER_GB * _usd_rate(known, "egress-price")
            known["egress_price"] = SourcedValue(price, list_prices.EGRESS_SOURCE)
        else:
            known["egress_price"] = SourcedValue(0.0, "left out: the list price needs --usd-rate")


def _choose_gpu(known: dict[str, SourcedValue], seen_model: str, priced: set[str]) -> SourcedValue:
    """Return the GPU model to price: the one stated, or else the history's, or else the usual."""
    if "gpu" in known:
        return known["gpu"]
    seen = _model(seen_model)
    if seen in priced or (seen and "on_demand_price" in known):
        return SourcedValue(seen, "the history")
    why = f"there is no price for the history's {seen}" if seen else "the history names none"
    return SourcedValue(_USUAL_GPU, f"default: {why}")


def _cheapest(
    prices: Sequence[ListPrice], model: str, known: dict[str, SourcedValue]
) -> tuple[ListPrice, float]:
    """Return the row with the lowest on-demand price for a GPU-hour, and that price."""
    rows = [row for row in prices if _model(row.gpu_model) == model and row.on_demand]
    memory_gb = named_gpus(known["gpu"].value, 1).memory_gb or 0
    rows = [row for row in rows if (row.gpu_memory_gb or memory_gb) >= memory_gb]
    regions = {row.region for row in rows}
    if "region" in known:
        rows = [row for row in rows if row.region == known["region"].value.lower()]
    if not rows:
        where = f" in {known['region'].value}" if "region" in known else ""
        fix = near_miss(known["region"].value, regions) if where else "Give --on-demand-price."
        raise InputError(
            f"The price file has no on-demand price for the {known['gpu'].value}{where}. {fix}"
        )
    row = min(rows, key=lambda candidate: (candidate.on_demand or 0) / candidate.gpus)
    known.setdefault("region", SourcedValue(row.region, "the cheapest in the price file"))
    return row, float(row.on_demand or 0) / row.gpus


def _usd_rate(known: dict[str, SourcedValue], instead: str) -> float:
    """Return what a US dollar is in the plan's currency. `instead` is a flag that avoids this."""
    if (currency := known["currency"].value) == "USD":
        return 1.0
    if "usd_rate" not in known:
        raise InputError(
            f"List prices are in US dollars, and the plan is in {currency}. "
            f"Give --usd-rate ({currency} for one dollar), or --{instead}."
        )
    return float(known["usd_rate"].value)


def _model(name: str) -> str:
    return named_gpus(name, 1).model or ""
