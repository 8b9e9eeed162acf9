"""These tests cover the Alembic migrations."""

from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from burstlane.db import expiries, tables
from burstlane.db.database import Database, open_backend
from burstlane.db.schema import HEAD_REVISION, migrate
from burstlane.model.config.retention import Retention
from burstlane.model.errors import BurstlaneError


@pytest.mark.parametrize("first_revision", ["0001", HEAD_REVISION])
def test_the_migrations_make_the_tables_that_the_code_uses(location, first_revision):
    with closing(open_backend(location)) as backend, backend.writing() as connection:
        migrate(connection, "", first_revision)
    with Database(location).reading() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, tables.metadata) == []
        assert context.get_current_revision() == HEAD_REVISION


def test_work_that_ended_before_there_was_retention_can_expire(location):
    with closing(open_backend(location)) as backend, backend.writing() as connection:
        migrate(connection, "", "0002")
        row = "INSERT INTO workloads VALUES (:id, 1, '', '', '', '', :live, '', :data)"
        connection.execute(text(row), {"id": "a", "live": False, "data": '{"ended_at": 5.5}'})
        connection.execute(text(row), {"id": "b", "live": True, "data": '{"ended_at": null}'})
    with Database(location).reading() as connection:
        assert expiries.due(connection, Retention(logs="1d"), 10**6) == ["a"]


def test_a_database_from_a_newer_version_is_left_alone(location):
    with Database(location).writing() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(BurstlaneError, match="newer burstlane"):
        Database(location)
