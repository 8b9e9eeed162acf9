"""These helpers read the ledger and the audit log straight from a database's rows."""

from sqlalchemy import BigInteger, func, select

from burstlane.db import tables
from burstlane.db.books import audit_log


def ledger_sums(connection, month=None):
    """Return the ledger's amounts, summed by team, pool, market and kind, without the roll-ups."""
    ledger = tables.ledger.c
    groups = (ledger.team, ledger.pool, ledger.market, ledger.kind)
    # PostgreSQL's sum of integers is a decimal.
    query = select(*groups, func.sum(ledger.amount).cast(BigInteger).label("amount"))
    if month:
        query = query.where(ledger.month == month)
    return list(connection.execute(query.group_by(*groups).order_by(*groups)))


def audit_messages(connection):
    """Return the message of every row in the audit log, oldest first."""
    return [row["message"] for row in audit_log.every_row(connection)]
