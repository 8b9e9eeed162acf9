"""This module brings the tables to a revision."""

from pathlib import Path

from sqlalchemy import Connection, inspect, text

from burstlane.db import tables
from burstlane.model.errors import BurstlaneError

HEAD_REVISION = "0005"


def revision_of(connection: Connection) -> str | None:
    """Return the database's Alembic revision, or None if it has no tables of ours."""
    if not inspect(connection).has_table("alembic_version"):
        return None
    return connection.execute(text("SELECT version_num FROM alembic_version")).scalar()


def migrate(connection: Connection, name: str, wanted: str = HEAD_REVISION) -> None:
    """Upgrade the tables to `wanted`. Raises BurstlaneError if they are newer than that."""
    revision = revision_of(connection)
    if revision == wanted:
        return
    if revision is not None and revision > wanted:
        raise BurstlaneError(f"{name} was written by a newer burstlane. Upgrade this one.")
    # Alembic is large, and most starts have nothing for it to do. That includes a laptop's first.
    if revision is None and wanted == HEAD_REVISION and connection.dialect.name == "sqlite":
        _create_tables(connection)
        return
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    location = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", location.replace("%", "%%"))
    command.upgrade(config, wanted)


def _create_tables(connection: Connection) -> None:
    """Make today's tables in an empty database, and record their revision as Alembic would."""
    tables.metadata.create_all(connection)
    connection.execute(text("CREATE TABLE alembic_version (version_num VARCHAR(32) PRIMARY KEY)"))
    connection.execute(text("INSERT INTO alembic_version VALUES (:head)"), {"head": HEAD_REVISION})
