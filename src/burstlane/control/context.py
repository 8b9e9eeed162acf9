"""The control loop's parts reach the database, the store and the secrets through this context."""

from dataclasses import dataclass, field

from burstlane.control.credentials import scoped_token
from burstlane.control.stores.server_store import store_of, store_url
from burstlane.control.vault import Vault
from burstlane.db import servers
from burstlane.db.database import Database
from burstlane.model.app_folder import AppFolder
from burstlane.model.config.config import Config
from burstlane.model.wire.nodes import Contact
from burstlane.storage.store import Store


@dataclass(frozen=True)
class ServerContext:
    """It holds what belongs to this server and outlasts a reload of the config."""

    database: Database
    home: AppFolder
    url: str
    _stores: dict[tuple[str, bool], Store] = field(default_factory=dict, compare=False)

    @property
    def vault(self) -> Vault:
        return Vault(self.database, self.home)

    def store(self, config: Config) -> Store:
        """Return the server's own store, which is opened once for each way of configuring it."""
        key = (store_url(config, self.home), any(pool.shared for pool in config.pools.values()))
        if key not in self._stores:
            self._stores[key] = store_of(config, self.home)
        return self._stores[key]

    def contact(self, scope: str) -> Contact:
        """Return the servers' addresses, with a token that is good for `scope` alone."""
        return contact_for(self.database, self.home, self.url, scope)


def contact_for(database: Database, home: AppFolder, url: str, scope: str) -> Contact:
    """Return how a supervisor is to reach the servers, with a token for `scope`.

    It is the same whichever server asks, so that a successor repeats a launch identically.
    """
    with database.reading() as connection:
        known = servers.listing(connection)
    first, *others = sorted({server.url for server in known}) or [url]
    token = scoped_token(database.secret, scope)
    contact = Contact(url=first, token=token, address_file=str(home.address))
    if others:
        contact["others"] = others
    if authorities := sorted({server.ca for server in known if server.ca}):
        contact["ca"] = "".join(authorities)
    return contact
