"""Both databases have INSERT ... ON CONFLICT, but SQLAlchemy builds it apart for each."""

from functools import cache
from importlib import import_module
from typing import Any

from sqlalchemy import Table


@cache
def upsert(table: Table, dialect: str) -> Any:
    """Return a statement that inserts a row, or replaces the one with the same key."""
    statement = _insert(table, dialect)
    changed = {
        column.name: statement.excluded[column.name] for column in table.c if not column.primary_key
    }
    return statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=changed)


@cache
def add_up(table: Table, dialect: str, sums: tuple[str, ...], latest: tuple[str, ...] = ()) -> Any:
    """Return a statement that inserts a row, or adds it to the one with the same key.

    The columns in `sums` are added up, and those in `latest` are replaced.
    """
    statement = _insert(table, dialect)
    changed = {name: table.c[name] + statement.excluded[name] for name in sums}
    changed |= {name: statement.excluded[name] for name in latest}
    return statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=changed)


@cache
def insert_if_new(table: Table, dialect: str) -> Any:
    """Return a statement that inserts a row if its key is free, and yields a row only then."""
    return _insert(table, dialect).on_conflict_do_nothing().returning(*table.primary_key)


def _insert(table: Table, dialect: str) -> Any:
    return import_module(f"sqlalchemy.dialects.{dialect}").insert(table)
