"""How a supervisor is to reach the installation."""

from burstlane.control.credentials import scoped_token
from burstlane.db import servers
from burstlane.db.database import Database
from burstlane.model.home import AppFolder
from burstlane.model.wire.nodes import Contact


def contact_for(database: Database, home: AppFolder, url: str, scope: str) -> Contact:
    """The same whichever server asks, so that a successor repeats a launch identically."""
    with database.reading() as connection:
        known = servers.listing(connection)
    first, *others = sorted({it.url for it in known}) or [url]
    token = scoped_token(database.secret, scope)
    contact = Contact(url=first, token=token, address_file=str(home.address))
    if others:
        contact["others"] = others
    if authorities := sorted({it.ca for it in known if it.ca}):
        contact["ca"] = "".join(authorities)
    return contact
