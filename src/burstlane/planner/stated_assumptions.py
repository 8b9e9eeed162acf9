"""Reads the assumptions that a user states in flags, in an `--assume` file or in a config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, ValidationInfo, create_model

from burstlane.model.config.config import Config
from burstlane.model.config.pools import LocalPool, OwnedPool
from burstlane.model.errors import InputError
from burstlane.model.providers.sandbox import SandboxPool
from burstlane.model.yaml.documents import Section, only_tree, validate
from burstlane.planner.owned_pools import stated_gpus
from burstlane.planner.settings import PROFILE, SETTINGS, Setting

Grouping = Literal["team", "type"]


@dataclass(frozen=True)
class StatedAssumptions:
    """The settings that one source states, for all the work and for single groups."""

    source: str
    values: Mapping[str, Any]  # These are keyed by their settings' keys.
    groups: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    by: Grouping | None = None  # This says whether `groups` are teams or types.
    has_unsized_pool: bool = False  # An owned pool leaves its GPUs for the server to find.


def from_flags(texts: Mapping[str, str | None], currency: str) -> StatedAssumptions:
    """Parse the command line's flags. Amounts are in `currency`, unless a flag names another."""
    values: dict[str, Any] = {}
    for key, setting in SETTINGS.items():
        if (text := texts.get(key)) is not None:
            try:
                values[key] = setting.kind.parse(text, values.get("currency", currency))
            except InputError as error:
                raise InputError(f"{setting.flag}: {error}") from None
    return StatedAssumptions("the command line", values)


def from_file(content: bytes | str, filename: str, currency: str) -> StatedAssumptions:
    """Parse an `--assume` file. Amounts are in `currency`, unless the file names another."""
    tree = only_tree(content, filename)
    if isinstance(tree.data, dict) and isinstance(tree.data.get("currency"), str):
        currency = tree.data["currency"].strip().upper()
    values = validate(_AssumeFile, tree, currency).model_dump(exclude_none=True)
    teams, types = values.pop("teams"), values.pop("types")
    if teams and types:
        raise InputError(tree.error(("types",), "a plan is by team or by type. Keep one of them."))
    return StatedAssumptions(
        filename, values, teams or types, "team" if teams else "type" if types else None
    )


def from_config(config: Config, filename: str) -> StatedAssumptions:
    """Return a config's fleet and prices, so that its policy is compared with like."""
    values: dict[str, Any] = {"currency": config.currency, "usd_rate": config.usd_rate}
    local = config.pools_of(LocalPool).values()
    owned = [(pool, pool.gpus) for pool in local if pool.gpus and pool.gpus.number]
    if owned:
        fleet = sum(pool.nodes * gpus.number for pool, gpus in owned)
        hourly = sum(float(pool.gpu_hour_cost) * pool.nodes * gpus.number for pool, gpus in owned)
        values |= {
            "fleet": fleet,
            "owned_price": hourly / fleet or None,
            "gpu": owned[0][1].model,
            "gpus_per_node": owned[0][1].number,
            "country": owned[0][0].country,
        }
    unsized = [pool for pool in config.pools_of(OwnedPool).values() if stated_gpus(pool) is None]
    if unsized:
        values["fleet"] = None
        values["owned_price"] = float(unsized[0].gpu_hour_cost) or values.get("owned_price")
        values["country"] = unsized[0].country or values.get("country")
    rented = [pool for pool in config.pools.values() if not pool.owned]
    sandboxes = config.pools_of(SandboxPool).values()
    offers = [offer for pool in sandboxes for offer in pool.offers if offer.gpus.number]
    for key, market in (("on_demand_price", "on_demand"), ("spot_price", "spot")):
        prices = [float(getattr(offer, market) or 0) / offer.gpus.number for offer in offers]
        values[key] = min(filter(None, prices), default=None)
    if rented:
        first = rented[0]
        reclaim_rate = first.reclaim_rate if isinstance(first, SandboxPool) else 0
        values |= {
            "cloud_country": first.country,
            "max_gpus": sum(pool.max_gpus for pool in rented),
            "boot_time": first.boot_time,
            "idle_timeout": first.idle_timeout,
            "bandwidth": first.bandwidth,
            "egress_price": float(first.egress_per_gb) or None,
            "interruption_rate": reclaim_rate or first.interruption_rate,
        }
    values = {key: value for key, value in values.items() if value is not None}
    return StatedAssumptions(filename, values, has_unsized_pool=bool(unsized))


def _field(setting: Setting) -> Any:
    """Return the type and default of the pydantic field that reads a setting."""

    def read(value: object, info: ValidationInfo) -> Any:
        if not isinstance(value, str):
            raise InputError("this has to be one value.")
        return setting.kind.parse(value, (info.context or {})["currency"])

    return Annotated[Any, PlainValidator(read)], None


_Profile: Any = create_model(
    "Profile", __base__=Section, **{setting.key: _field(setting) for setting in PROFILE}
)
_GROUPS: Any = (dict[str, _Profile], Field(default_factory=dict))
_AssumeFile = create_model(
    "AssumeFile",
    __base__=Section,
    teams=_GROUPS,
    types=_GROUPS,
    **{key: _field(setting) for key, setting in SETTINGS.items()},
)
