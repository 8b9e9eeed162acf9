"""`disconnect` takes a pool out of the config, and removes what `connect` made for it."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from burstlane.cli import embedded
from burstlane.cli.commands.admin.connect.config_text import ConfigText
from burstlane.cli.commands.admin.connect.dialogue import agrees, open_config
from burstlane.cli.commands.admin.connect.reload import apply_config, installation_of
from burstlane.cli.commands.admin.connect.unfinished import UnfinishedPools
from burstlane.cli.output import note, plain, print_json
from burstlane.client import Client
from burstlane.clouds.cloud import Cloud, CloudError
from burstlane.clouds.connector import CloudResource, Connector, Keys, connector_class
from burstlane.control.adapters import cloud_of
from burstlane.control.stores.pool_stores import Stores
from burstlane.model.app_folder import AppFolder
from burstlane.model.config.config import Config
from burstlane.model.config.pools import CloudPool
from burstlane.model.errors import BurstlaneError, InputError, near_miss

_NETWORK_KEYS = ("network", "subnets")


def disconnect_pool(args: Namespace) -> int:
    """Check that the pool is unused, ask the user, and remove it from the config and the cloud."""
    home, name = embedded.own_home(), args.pool
    file, text = open_config(home, args.config)
    unfinished = UnfinishedPools(home)
    in_config = name in text.parse().pools
    keys = _keys_of(name, text, unfinished)
    with_pool = ConfigText(text.text, str(file))
    with_pool.set_pool(name, keys)
    config, installation = with_pool.parse(), installation_of(home)
    connector = connector_class(keys["cloud"])(name, config, home.path, installation)
    if in_config:
        _remove_from(text, name)

    note(plain(f"Signed in as {connector.sign_in().who}."))
    with _server_running(home, file, needed=in_config):
        _refuse_while_in_use(home, name, connector)
        parts = connector.parts()
        note(f"\nTo remove pool {name}, and whichever of these no other pool uses:")
        for part in parts:
            note(f"  - {part.description}")
        if not (args.yes or agrees("Go ahead?", "--yes")):
            note("Nothing was removed.")
            return 1
        keep_data = _keeps_data(args, parts, config, home)
        # A node may have been rented while a question was open.
        _refuse_while_in_use(home, name, connector)
        # The config goes first, so that the server launches nothing more.
        unfinished.remember(name, keys)
        if in_config:
            try:
                apply_config(home, file, text)
            except BurstlaneError:
                unfinished.forget(name)
                raise

    kept = [part for part in parts if keep_data and part.holds_data]
    try:
        _remove_leftovers(cloud_of(config, name, home.path, installation))
        for part in reversed(parts):
            if part not in kept:
                part.remove()
    except (BurstlaneError, KeyboardInterrupt):
        note(f"Some of it is left. Run `burstlane disconnect {name}` again to finish.")
        raise
    if kept:  # The network is gone, so a later `connect` must not look for it.
        unfinished.remember(name, {key: keys[key] for key in keys if key not in _NETWORK_KEYS})
    else:
        unfinished.forget(name)
    if args.json:
        print_json({"pool": name, "kept": [part.description for part in kept]})
    elif kept:
        print(f"Pool {name} is disconnected. Its bucket stays, and is billed for what it holds.")
        print(f"`connect` would use it again; `disconnect {name} --delete-data` deletes it.")
    else:
        print(f"Pool {name} is disconnected.")
    return 0


def _keys_of(name: str, text: ConfigText, unfinished: UnfinishedPools) -> Keys:
    """Return the keys of a connected pool, from the config or from an unfinished run's note."""
    known = unfinished.all()
    for pool, settings in text.parse().pools.items():
        if isinstance(settings, CloudPool) and settings.connected:
            known[pool] = text.pool_keys(pool)
        elif pool == name and name not in known:
            raise InputError(f"`connect` did not make pool {name!r}. Take it out of the config.")
    if name not in known:
        raise InputError(f"No pool {name[:80]!r} is connected. {near_miss(name, known)}")
    return known[name]


def _remove_from(text: ConfigText, name: str) -> None:
    text.remove_pool(name)
    try:
        text.parse()
    except InputError as error:
        fix = "Take it out there, and run this again."
        raise InputError(f"The config names {name} elsewhere too. {fix}\n{error}") from None


@contextmanager
def _server_running(home: AppFolder, file: Path, *, needed: bool) -> Iterator[None]:
    """Run the server meanwhile, since only it knows whether unfinished work needs the pool."""
    started = needed and home.database.exists() and embedded.start(home, file)
    try:
        yield
    finally:
        if started:
            embedded.stop(home, cancel=False)


def _refuse_while_in_use(home: AppFolder, name: str, connector: Connector) -> None:
    """Raise an error if the pool has nodes, or if any machine uses its network."""
    if embedded.is_up(home):
        with Client(home=home.path) as client:
            nodes = [node["id"] for node in client.nodes() if node["pool"] == name]
        if nodes:
            raise BurstlaneError(
                f"Pool {name} still has nodes. Let their work finish, or run "
                f"`burstlane nodes release {' '.join(nodes)}`. Then run this again."
            )
    if machines := connector.machines():
        raise BurstlaneError(
            f"These machines still use the pool's network: {', '.join(machines)}. The reaper "
            "deletes a node when its lease ends; or delete them in the cloud's console."
        )


def _remove_leftovers(cloud: Cloud) -> None:
    """Delete stray resources. No sweep will look at the pool again, so they would bill for ever."""
    try:
        leftovers = cloud.leftovers()
    except CloudError:
        return  # A pool that was only half made can't be listed, and has never had a node.
    for leftover in leftovers:
        cloud.remove(leftover)


def _keeps_data(
    args: Namespace, parts: Sequence[CloudResource], config: Config, home: AppFolder
) -> bool:
    """Return whether the bucket stays. If it holds files and no flag says, ask the user."""
    if args.keep_data or args.delete_data:
        return bool(args.keep_data)
    has_bucket = any(part.holds_data and part.exists() for part in parts)
    if not (has_bucket and config.pools[args.pool].store):
        return False
    with suppress(BurstlaneError):  # A bucket that can't be listed may hold anything.
        if not Stores(config, home).of_pool(args.pool).list():
            return False
    question = "The bucket holds checkpoints, logs or outputs. Delete them for good?"
    return not agrees(question, "--delete-data or --keep-data: the pool's bucket holds files")
