"""This revision creates servers, workloads, nodes, the inbox, the ledger and the audit log."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

# Sorted by bytes, as in SQLite, whatever the database's locale.
_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def _required(kind: Any, names: str, **options: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False, **options) for name in names.split()]


def _optional(names: str, **options: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, _TEXT, **options) for name in names.split()]


def _key(names: str) -> list[sa.Column[Any]]:
    return _required(_TEXT, names, primary_key=True)


def _serial() -> sa.Column[Any]:
    return sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True)


def upgrade() -> None:
    op.create_table(
        "installation",
        *_key("id"),
        *_required(_TEXT, "secret"),
        *_optional("currency leader token"),
        *_required(sa.BigInteger, "epoch reloads"),
    )
    op.create_table(
        "servers",
        *_key("id"),
        *_required(_TEXT, "url host version config"),
        *_required(sa.BigInteger, "pid beat"),
        *_required(sa.Double, "seen_at"),
        *_optional("ca"),
    )
    op.create_table("inbox", _serial(), *_required(_TEXT, "kind data"), sqlite_autoincrement=True)
    op.create_table("submissions", *_key("key"), *_required(_TEXT, "fingerprint reply"))
    op.create_table(
        "workloads",
        *_key("id"),
        *_required(sa.BigInteger, "sequence"),
        *_required(_TEXT, "name team kind state"),
        *_required(sa.Boolean, "live"),
        *_required(_TEXT, "job data"),
    )
    op.create_index("workloads_in_order", "workloads", ["sequence", "team", "state", "name", "id"])
    op.create_index("workloads_live", "workloads", ["live", "sequence"])
    op.create_index("workloads_by_name", "workloads", ["name", "sequence"])
    for table in ("tasks", "attempts", "nodes"):
        op.create_table(
            table,
            *_key("id"),
            *_required(_TEXT, "" if table == "nodes" else "workload", index=True),
            *_required(sa.Boolean, "live", index=True),
            *_required(_TEXT, "data"),
        )
    op.create_table(
        "enrolments",
        *_key("node"),
        *_required(_TEXT, "script"),
        *_required(sa.Double, "expires_at"),
        *_required(sa.Boolean, "seal_wanted sealed"),
        *_optional("address claim public_key"),
    )
    op.create_table("bridge", *_key("id"), *_required(_TEXT, "data"))
    op.create_table("facts", *_key("topic key"), *_required(_TEXT, "value"))
    _create_books()
    _create_logs()


def _create_books() -> None:
    op.create_table(
        "ledger",
        _serial(),
        *_required(sa.Double, "at seconds gpu_s cpu_s"),
        sa.Column("start", sa.Double),
        *_required(_TEXT, "month", index=True),
        *_required(_TEXT, "kind part team pool market"),
        *_required(sa.BigInteger, "amount on_demand price size"),
        *_required(sa.Integer, "gpus"),
        *_optional("workload", index=True),
        *_optional("attempt node type instance zone"),
    )
    op.create_index("ledger_in_time", "ledger", ["kind", "at", "market", "gpus", "team", "attempt"])
    for table, more_keys in (("totals", ""), ("workload_totals", "workload")):
        op.create_table(
            table,
            *_key(f"period {more_keys} team pool market kind part type service provider region"),
            *_required(sa.BigInteger, "amount dollars on_demand compared"),
            *_required(sa.BigInteger, "runs run_cost tasks requests tokens"),
            *_required(sa.Double, "gpu_s cpu_s byte_s bytes"),
        )
    op.create_index("ix_workload_totals_workload", "workload_totals", ["workload"])
    op.create_table(
        "rentals",
        *_key("month node"),
        *_required(_TEXT, "team pool"),
        *_optional("cloud machine job_id"),
        *_required(sa.BigInteger, "gpus amount dollars"),
        *_required(sa.Double, "start gpu_s"),
    )
    op.create_table(
        "capacity",
        *_key("pool"),
        *_required(sa.Double, "since"),
        *_required(sa.BigInteger, "gpus others price on_demand"),
    )
    op.create_table(
        "closings",
        *_key("month"),
        *_required(sa.Double, "at"),
        *_optional("usd_rate"),
        *_required(_TEXT, "rule time_zone lines days"),
    )


def _create_logs() -> None:
    op.create_table(
        "alerts",
        _serial(),
        *_required(sa.Double, "at"),
        *_required(_TEXT, "key kind message details"),
        *_optional("team"),
    )
    op.create_table(
        "deliveries",
        *_required(sa.BigInteger, "alert", primary_key=True),
        *_key("channel"),
        *_required(_TEXT, "state", index=True),
        *_required(sa.Integer, "tries"),
        *_required(sa.Double, "due_at"),
        *_optional("error"),
    )
    op.create_table(
        "audit",
        _serial(),
        *_required(sa.Double, "at"),
        *_required(_TEXT, "action message actor previous hash"),
        *_optional("workload", index=True),
        *_optional("team pool node region country details"),
    )
    only_row = {"primary_key": True, "autoincrement": False}
    op.create_table(
        "audit_head",
        *_required(sa.Integer, "id", **only_row),
        *_required(sa.BigInteger, "rows"),
        *_required(_TEXT, "hash"),
    )
    op.create_table("settings", *_required(sa.Integer, "id", **only_row), *_required(_TEXT, "data"))
    op.create_table(
        "whereabouts",
        *_key("dataset form pool region country path team"),
        *_required(sa.Boolean, "on_prem", primary_key=True),
        *_required(sa.Double, "first last"),
        *_required(sa.BigInteger, "times"),
        *_optional("last_workload"),
    )
