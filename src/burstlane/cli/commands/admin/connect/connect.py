"""`connect` checks a cloud account, creates what a pool needs, and adds the pool to the config."""

import secrets
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from burstlane.cli import embedded
from burstlane.cli.commands.admin.connect import SMALL_CAP
from burstlane.cli.commands.admin.connect.config_text import ConfigText, merged, parse_setting
from burstlane.cli.commands.admin.connect.dialogue import agrees, open_config, show_problems
from burstlane.cli.commands.admin.connect.reload import (
    apply_config,
    installation_of,
    share_credentials,
)
from burstlane.cli.commands.admin.connect.unfinished import UnfinishedPools
from burstlane.cli.output import note, plain, print_json
from burstlane.clouds.catalog.quotes import usd_rate
from burstlane.clouds.cloud import Cloud, Finding
from burstlane.clouds.connector import (
    CloudResource,
    Keys,
    UnfinishedError,
    connector_class,
    wait_until,
)
from burstlane.clouds.registry import provider_of
from burstlane.control.adapters import cloud_of
from burstlane.control.stores.pool_stores import Stores
from burstlane.model.api.doctor import CheckView
from burstlane.model.app_folder import AppFolder
from burstlane.model.config.config import Config
from burstlane.model.config.pools import CloudPool
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.money import format_money, parse_money
from burstlane.operations.config_file import check_config
from burstlane.operations.doctor.checks import try_store

_SETTLING_S = 15
_OWN_FLAGS = {"cloud", "region", "connected"}

# A new lane prices an hour's delay at about what a GPU costs for an hour on demand.
_DELAY_COST_USD = 3


def connect_pool(args: Namespace) -> int:
    """Sign in, show what is missing, create it if the user agrees, and load the new config."""
    home = embedded.own_home()
    file, text = open_config(home, args.config)
    unfinished = UnfinishedPools(home)
    provider_of(args.cloud).require_country(args.region)
    name, keys, store_keys = _wanted_pool(args, text, unfinished)
    _edit(text, name, keys, args.budget)
    connector_type = connector_class(args.cloud)

    installation = installation_of(home)
    login = connector_type(name, _checked(text, file), home.path, installation).sign_in()
    note(plain(f"Signed in as {login.who}."))
    keys = merged(keys, login.keys)
    text.set_pool(name, keys)
    config = _checked(text, file)
    connector = connector_type(name, config, home.path, installation)
    parts = connector.parts()
    missing = [part for part in parts if not part.exists()]
    before = connector.check(missing)
    if show_problems(before):
        raise BurstlaneError("Nothing was created. Mend the above, and run this again.")

    _show_plan(name, config, file, missing)
    if missing and not (args.yes or agrees("Go ahead?", "--yes")):
        note("Nothing was created.")
        return 1
    unfinished.remember(name, keys)
    keys = merged(keys, _create(name, parts, missing))
    text.set_pool(name, _with_store_keys(keys, store_keys))
    config = _checked(text, file)
    store = _wait_for_store(name, config, home)
    share_credentials(home, connector.variable_prefixes)
    apply_config(home, file, text)
    unfinished.forget(name)

    findings = [*_check_new_pool(cloud_of(config, name, home.path, installation)), store]
    shown = {found.check for found in before}
    failed = show_problems(found for found in findings if found.check not in shown)
    if args.json:
        created = [part.description for part in missing]
        print_json({"ok": not failed, "pool": name, "config": str(file), "created": created})
    elif not failed:
        print(f"Pool {name} is connected. `burstlane doctor --yes` proves it on one small node.")
    if failed:
        note(f"Pool {name} is in {file}, but can't launch until the above is mended.")
    return int(failed)


def _wanted_pool(
    args: Namespace, text: ConfigText, unfinished: UnfinishedPools
) -> tuple[str, Keys, Keys]:
    """Return the pool's name and keys, and the keys for a store that is yet to be created."""
    config, place = text.parse(), {"cloud": args.cloud, "region": args.region}
    known = unfinished.all() | {name: text.pool_keys(name) for name in config.pools}
    here = [name for name, keys in known.items() if place.items() <= keys.items()]
    connected_here = [name for name in here if "connected" in known[name]]
    name = args.pool or next(iter(connected_here), f"{args.cloud}-{args.region}")
    if name in known and (name not in here or known[name].get("joins")):
        problem = f"Pool {name!r} exists, and is not a direct pool in {args.region} on {args.cloud}"
        raise InputError(f"{problem}. Name another with --pool.")
    # The mark begins with a letter, so that YAML never reads it as a number.
    mark = secrets.choice("abcdef") + secrets.token_hex(4)[:7]
    keys: dict[str, Any] = place | {"max_gpus": SMALL_CAP}
    keys |= {} if name in config.pools else {"max_cpu_nodes": SMALL_CAP}
    keys |= {"connected": unfinished.all().get(name, {}).get("connected", mark)}
    keys = merged(keys, known.get(name, {}))
    for setting in map(parse_setting, args.set):
        if refused := setting.keys() & {*_OWN_FLAGS, "joins"}:
            raise InputError(f"--set can't change `{min(refused)}`. Leave it out.")
        keys = merged(keys, setting)
    if args.max_gpus is not None:
        keys["max_gpus"] = args.max_gpus
    store = keys.get("store")
    return name, keys, keys.pop("store") if isinstance(store, dict) and "url" not in store else {}


def _edit(text: ConfigText, name: str, keys: Keys, budget: str | None) -> None:
    """Put the pool, its place in the default lane and the budget into the config's text."""
    before = text.parse()
    rate = usd_rate(before)  # Without one, nothing in the pool would have a price.
    text.set_pool(name, keys)
    pool = text.parse().pool_as(name, CloudPool)
    if not (pool.public_address or pool.network or pool.subnets):
        raise InputError(
            "Nodes with no public address need a network of yours that leads out. "
            "Name it with --set network=ID, or use `burstlane export terraform`."
        )
    # Its owner may have moved a pool that is in use to lanes of their own choosing.
    if name not in before.pools:
        text.put_in_default_lane(name, float(f"{_DELAY_COST_USD * float(rate):.2g}"))
    if budget is not None:
        amount = parse_money(budget, before.currency)
        text.set_budget(int(amount) if amount == int(amount) else float(amount))
    elif before.budget is None:
        raise InputError("Say how much may be spent on rented nodes in a month, with --budget.")


def _checked(text: ConfigText, file: Path) -> Config:
    return check_config(text.text, file)


def _show_plan(name: str, config: Config, file: Path, missing: Sequence[CloudResource]) -> None:
    """Tell the user what will be created, and what it may cost."""
    pool = config.burst_pool(name)
    if missing:
        note(f"\nTo create in {pool.region} ({pool.country}):")
    for part in missing:
        note(f"  - {part.description}\n    Cost: {part.cost}.")
    budget = format_money(str(config.budget), config.currency)
    note(
        f"\nIn {file}, pool {name} gets a cap of {pool.max_gpus} GPUs and {pool.max_cpu_nodes} "
        f"other nodes.\nNodes are rented only when work needs them, for at most {budget} a month."
    )
    if not config.enforces_any:
        note("warning: with `mode: observe`, nothing is rented. Set `mode: enforce` to burst.")


def _create(name: str, parts: Sequence[CloudResource], missing: Sequence[CloudResource]) -> Keys:
    """Create whichever of the cloud resources are missing, and return the pool keys that
    name all.
    """
    keys: Keys = {}
    try:
        for part in parts:
            if part in missing:
                note(f"Creating {part.description.partition(',')[0]}...")
            keys = merged(keys, part.create())
    except (BurstlaneError, KeyboardInterrupt):
        note(f"Run this again to finish, or `burstlane disconnect {name}` to remove what was made.")
        raise
    return keys


def _with_store_keys(keys: Keys, store_keys: Keys) -> Keys:
    store = keys["store"]
    if isinstance(store, dict):
        store = merged(store, store_keys)
        store = store["url"] if len(store) == 1 else store
    return {**keys, "store": store}


def _check_new_pool(cloud: Cloud) -> Sequence[Finding]:
    """Check the pool, retrying for a while: a cloud may deny that what it just created exists."""
    findings: list[Finding] = []

    def passes() -> bool:
        findings[:] = cloud.check()
        return all(found.level != "failure" or found.check == "quota" for found in findings)

    with suppress(UnfinishedError):
        wait_until(passes, "the pool", _SETTLING_S)
    return findings


def _wait_for_store(name: str, config: Config, home: AppFolder) -> Finding:
    """Use the bucket as a node would until that works, since new rights take minutes to spread."""
    store, tries = Stores(config, home).of_pool(name), list[CheckView]()

    def works() -> bool:
        tries.append(try_store(store, name, signed=True))
        if len(tries) == 2:
            note("Waiting for the cloud to open the bucket, which can take a few minutes...")
        return tries[-1]["level"] == "ok"

    with suppress(UnfinishedError):
        wait_until(works, store.url)
    level: Literal["ok", "failure"] = "ok" if tries[-1]["level"] == "ok" else "failure"
    return Finding("store", level, tries[-1]["detail"], tries[-1]["fix"])
