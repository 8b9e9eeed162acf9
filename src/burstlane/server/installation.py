"""This module assembles the parts of one running server, and starts, reloads and stops them."""

import hashlib
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Request
from sqlalchemy import Connection

from burstlane import __version__
from burstlane.books.alert_sender import AlertSender
from burstlane.bridge.downloads import pack_ahead
from burstlane.control.act.direct_links import DirectLinks
from burstlane.control.act.pod_links import PodLinks
from burstlane.control.adapters import connect
from burstlane.control.clock import SystemClock
from burstlane.control.context import ServerContext
from burstlane.control.credentials import read_secret
from burstlane.control.leadership import Leadership
from burstlane.control.loop import Loop
from burstlane.control.outboxes.collector import Outboxes
from burstlane.control.stores.byte_counts import ByteCounter
from burstlane.control.stores.pool_stores import Stores
from burstlane.control.stores.store_access import pools_used
from burstlane.control.vault import Vault
from burstlane.db import queries, servers
from burstlane.db.database import Database
from burstlane.db.location import locate, remember
from burstlane.direct.link import HomeSocket
from burstlane.model.app_folder import AppFolder
from burstlane.model.config.config import Config
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.events import Submission
from burstlane.model.fleet import Fleet
from burstlane.operations.config_file import read_config
from burstlane.operations.data.code_expiry import CodeExpirer
from burstlane.operations.data.dataset_copies import Copier
from burstlane.operations.data.maintenance import StorageMaintenance
from burstlane.operations.data.retention import Expirer
from burstlane.server.addresses import ServerAddress
from burstlane.server.auth.api_token import api_token
from burstlane.server.auth.identities import Identities
from burstlane.server.auth.refusals import Refusals
from burstlane.server.auth.revocations import Revocations
from burstlane.server.connection_limits import most_connections
from burstlane.server.gateways import Gateways
from burstlane.server.inside.peers import Peers, address_for_peers
from burstlane.server.inside.switchboard import Switchboard
from burstlane.storage.store import Store
from burstlane.system.json_files import read_json, write_json

log = logging.getLogger(__name__)


class Installation:
    """An installation is one server's database, stores, control loop and background workers.

    Routes get it through `CurrentInstallation`.
    """

    def __init__(
        self,
        home: AppFolder,
        address: ServerAddress,
        config_file: Path | None,
        shut_down: Callable[[], None],
    ) -> None:
        self.home, self.shut_down = home, shut_down
        config, location = read_config(config_file), locate(home)
        self.url = address.advertised or (config.server and config.server.url) or address.own_url
        self._address = address
        self.database = database = Database(location)
        self.stores, self.copier = Stores(config, home), Copier(database, home)
        self.server = servers.Server(
            database.postgres.session if database.postgres else "alone",
            self.url,
            address.ca,
            socket.gethostname(),
            os.getpid(),
            __version__,
            _digest(config),
            address_for_peers(address.own_url) if database.postgres else None,
            address.certificate,
        )
        self.switchboard = Switchboard(
            lambda: min(self.fleet.config.limits.connections, most_connections()) // 2
        )
        self.peers = Peers(database, self.server)
        # For each use of `forward`, this says until when its row in the audit log stands for it.
        self.forwards_audited_until: dict[str, float] = {}
        self.leadership = None
        if database.postgres:
            self._check_store_is_shared()
            self.leadership = Leadership(database, self.server, SystemClock())
        self.revocations = Revocations(database, Vault(database, home), lambda: self.store)
        self.identities = Identities(
            database,
            api_token(home, database),
            lambda: self.fleet.config,
            lambda: self.revocations.is_unchecked,
        )
        self.refusals = Refusals(database)
        self.gateways = Gateways(home, database, lambda: self.fleet.config)
        adapters = connect(config, home.path, database.installation)
        self.outboxes = Outboxes(database, lambda: self.stores, lambda: self.fleet)
        context = ServerContext(database, home, self.url)
        self.loop = Loop(adapters, context, self.leadership, self._follow_peers, self.outboxes)
        self.counter = ByteCounter(self.loop.inbox.append)
        self.node_socket = HomeSocket()
        self.links = DirectLinks(
            database,
            home,
            self.node_socket,
            lambda: self.loop.adapters,
            lambda: self.loop.leads,
            self.loop.inbox.append,
            lambda: pack_ahead(home.path / "supervisor"),
        )
        self.pod_links = PodLinks(
            database,
            self.node_socket,
            lambda: self.fleet.config,
            lambda: self.loop.leads,
            self.loop.inbox.append,
        )
        self.alert_sender = AlertSender(
            database, lambda: self.fleet.config.alerts, lambda name: read_secret(home, name)
        )
        expirer = Expirer(database, self.loop.ask, SystemClock())
        self.maintenance = StorageMaintenance(
            self.loop,
            self.copier,
            expirer,
            CodeExpirer(database, SystemClock()),
            self.outboxes,
            self.counter,
            lambda: self.stores,
        )
        self._reloading = threading.Lock()
        self._published: object = None
        with database.reading() as connection:
            self._reloads = servers.lead(connection).reloads
        remember(home, location)
        self._remember(config_file)

    @property
    def fleet(self) -> Fleet:
        return self.loop.adapters.fleet

    @property
    def store(self) -> Store:
        """Return the server's own store. The pools' stores may hold more of a workload's files."""
        return self.stores.base

    def files_of(self, job: Submission) -> Store:
        """Return one view of all the stores that may hold this workload's files."""
        with self.database.reading() as connection:
            return self.stores.across(pools_used(connection, self.stores.config, job))

    def start(self) -> None:
        """Announce this server, and start the loop and the background workers."""
        if not self.leadership:
            with self.database.writing() as connection:
                servers.heartbeat(connection, self.server)
        if not self.home.address.exists():
            self._publish([])
        self.maintenance.locate(self.stores)
        self.revocations.update()
        self.loop.start()
        self.links.start()
        self.pod_links.start()
        self.maintenance.start()
        self.gateways.start()
        self.alert_sender.start()

    def stop(self) -> None:
        """Stop the workers and the loop, give up the lead, and close the database."""
        self.maintenance.stop()
        with suppress(BurstlaneError):
            self.counter.report_the_rest(older_than_s=0)
        self.loop.stop()
        self.links.stop()
        self.pod_links.stop()
        self.gateways.stop()
        self.alert_sender.stop()
        self.loop.adapters.close()
        if (read_json(self.home.address) or {}).get("id") == self.server.id:
            self.home.address.unlink(missing_ok=True)
        if self.leadership:
            self.leadership.leave()
        self.database.close()

    def reload(self, config_file: Path | None) -> None:
        """Load a config, and have every other server read its own file again.

        If anything is wrong with the new config, the old one stays.
        """
        with self._reloading:
            self._load(config_file)
            with self.database.autocommit() as connection:
                self._reloads = servers.announce_reload(connection)

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Yield a read connection that sees the effect of every event handed in so far."""
        self.loop.inbox.wait_until_handled()
        with self.database.reading() as connection:
            yield connection

    def _load(self, config_file: Path | None) -> None:
        """Connect to what a config describes and give it to the loop, or else change nothing."""
        config = read_config(config_file)
        self._check_no_files_are_stranded(config)
        stores = Stores(config, self.home)
        self.maintenance.locate(stores)
        adapters = connect(config, self.home.path, self.database.installation)
        unused = self.loop.adapters
        try:
            self.loop.ask(lambda controller: controller.configure(adapters))
        except BaseException:
            unused = adapters
            raise
        finally:
            unused.close()
        self.stores = stores
        self.maintenance.wake()
        self.revocations.update()  # The store may be another.
        self._remember(config_file)
        self.server = replace(self.server, config=_digest(config))
        if self.leadership:
            self.leadership.server = self.server

    def _check_no_files_are_stranded(self, config: Config) -> None:
        """Refuse to change a pool's store while a live workload has files in it."""
        before = self.stores.config
        after = {name: pool.store.key for name, pool in config.pools.items() if pool.store}
        moved = {
            name
            for name, pool in before.pools.items()
            if pool.store and after.get(name) != pool.store.key
        }
        if not moved:
            return
        with self.database.reading() as connection:
            for workload in queries.list_workloads(connection, False, 2**31, None, None):
                for pool in moved.intersection(pools_used(connection, before, workload.job)):
                    raise InputError(
                        f"{workload.job.name} has files in the store of pool {pool!r}. "
                        "Change it once that has ended."
                    )

    def _follow_peers(self) -> None:
        """Act on the last heartbeat: publish new peers, and follow another server's reload.

        This runs on the loop's thread.
        """
        if self.leadership is None:
            return
        if self.loop.leads and self.leadership.peers != self._published:
            self._publish(self.leadership.peers)
        elif not self.loop.leads:
            self._published = None
        if (self.leadership.reloads or 0) > self._reloads and not self._reloading.locked():
            self._reloads = self.leadership.reloads or 0
            threading.Thread(target=self._reload_too, daemon=True).start()

    def _reload_too(self) -> None:
        try:
            with self._reloading:
                self._load(self.config_file)
        except (BurstlaneError, OSError) as error:
            log.error("Another server reloaded its config, but this one keeps its own: %s", error)

    def _publish(self, peers: list[tuple[str, str | None]]) -> None:
        """Write the servers' addresses for the commands and supervisors that share this folder."""
        server, self._published = self.server, peers
        authorities = {ca for _, ca in [*peers, (self.url, server.ca)] if ca}
        address = {
            "url": self._address.nearby_url,
            "certificate": self._address.certificate,
            "public": self.url,
            "others": sorted({url for url, _ in peers} - {self.url}),
            "ca": "".join(authorities),
        }
        write_json(
            self.home.address, address | {"pid": server.pid, "host": server.host, "id": server.id}
        )

    def _check_store_is_shared(self) -> None:
        """Refuse to start with a store other than that of the servers that are running.

        Code is uploaded through one server, and a job that needs it may be started by another.
        """
        mark = f"installations/{self.database.installation}"
        if self.store.exists(mark):
            return
        with self.database.reading() as connection:
            running = [
                peer for peer in servers.listing(connection) if peer.silent_s < servers.SILENCE_S
            ]
        if running:
            raise InputError(
                f"The server at {running[0].url} does not keep its files in {self.store.url}. "
                "Give all the servers one `server.store`: a shared folder or a bucket."
            )
        self.store.put(mark, b"")

    def _remember(self, config_file: Path | None) -> None:
        self.config_file = config_file
        if config_file:
            self.home.config_pointer.write_text(str(config_file))


def _digest(config: Config) -> str:
    return hashlib.sha256(repr(config).encode(errors="replace")).hexdigest()[:12]


async def _of_request(request: Request) -> Installation:
    installation: Installation = request.app.state.installation
    return installation


CurrentInstallation = Annotated[Installation, Depends(_of_request)]
