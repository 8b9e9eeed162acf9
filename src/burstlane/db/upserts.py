"""Statements that both databases have, and that SQLAlchemy builds apart for each."""

from functools import cache
from importlib import import_module
from typing import Any

from sqlalchemy import Table


@cache
def upsert(table: Table, dialect: str) -> Any:
    statement = _insert(table, dialect)
    changed = {it.name: statement.excluded[it.name] for it in table.c if not it.primary_key}
    return statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=changed)


@cache
def add_up(table: Table, dialect: str, sums: tuple[str, ...], latest: tuple[str, ...] = ()) -> Any:
    """To a row that is there already, it adds the `sums` and gives the `latest`."""
    statement = _insert(table, dialect)
    changed = {name: table.c[name] + statement.excluded[name] for name in sums}
    changed |= {name: statement.excluded[name] for name in latest}
    return statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=changed)


@cache
def insert_if_new(table: Table, dialect: str) -> Any:
    """Returns a row only if it added one."""
    return _insert(table, dialect).on_conflict_do_nothing().returning(*table.primary_key)


def _insert(table: Table, dialect: str) -> Any:
    return import_module(f"sqlalchemy.dialects.{dialect}").insert(table)
