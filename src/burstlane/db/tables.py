"""This module defines the tables.

A record's row has what listings filter on as columns, and the rest as JSON.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    TypeDecorator,
    types,
)


class _TextWithoutNul(TypeDecorator[str]):
    """PostgreSQL refuses NUL, and one in a job's message must not fail the loop's every commit."""

    impl = types.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\0", "\ufffd")


metadata = MetaData()
Text = types.Text().with_variant(_TextWithoutNul(), "postgresql")
_SERIAL = BigInteger().with_variant(Integer, "sqlite")


def _required(kind: Any, names: str, **options: Any) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False, **options) for name in names.split()]


def _optional(names: str) -> list[Column[Any]]:
    return [Column(name, Text) for name in names.split()]


installation = Table(
    "installation",
    metadata,
    Column("id", Text, primary_key=True),
    Column("secret", Text, nullable=False),
    Column("currency", Text),
    Column("epoch", BigInteger, nullable=False, default=0),
    Column("leader", Text),
    # This counts the requests to read the config again, which every server follows.
    Column("reloads", BigInteger, nullable=False, default=0),
    Column("token", Text),
)
servers = Table(
    "servers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("url", Text, nullable=False),
    Column("host", Text, nullable=False),
    Column("version", Text, nullable=False),
    Column("config", Text, nullable=False),
    Column("pid", BigInteger, nullable=False),
    Column("beat", BigInteger, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("ca", Text),
    *_optional("own_url certificate"),
)
inbox = Table(
    "inbox",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("data", Text, nullable=False),
    sqlite_autoincrement=True,
)
submissions = Table(
    "submissions",
    metadata,
    Column("key", Text, primary_key=True),
    Column("fingerprint", Text, nullable=False),
    Column("reply", Text, nullable=False),
)
workloads = Table(
    "workloads",
    metadata,
    Column("id", Text, primary_key=True),
    Column("sequence", BigInteger, nullable=False),
    Column("name", Text, nullable=False),
    Column("team", Text, nullable=False),
    Column("kind", Text, nullable=False, default="job"),
    Column("state", Text, nullable=False),
    Column("live", Boolean, nullable=False),
    Column("job", Text, nullable=False),
    Column("data", Text, nullable=False),
    Column("ended_at", Double),
    # This index has all that a search looks at, so the search need not read the wide rows.
    Index("workloads_in_order", "sequence", "team", "state", "name", "id"),
    Index("workloads_live", "live", "sequence"),
    Index("workloads_by_name", "name", "sequence"),
    Index("workloads_by_end", "ended_at", "id"),
)
expiries = Table(
    "expiries",
    metadata,
    *_required(Text, "workload part", primary_key=True),
    Column("at", Double, nullable=False),
    Column("deleted", Boolean, nullable=False, index=True),
)
tasks = Table(
    "tasks",
    metadata,
    Column("id", Text, primary_key=True),
    Column("workload", Text, nullable=False, index=True),
    Column("live", Boolean, nullable=False, index=True),
    Column("data", Text, nullable=False),
)
attempts = Table(
    "attempts",
    metadata,
    Column("id", Text, primary_key=True),
    Column("workload", Text, nullable=False, index=True),
    Column("live", Boolean, nullable=False, index=True),
    Column("data", Text, nullable=False),
)
nodes = Table(
    "nodes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("live", Boolean, nullable=False, index=True),
    Column("data", Text, nullable=False),
)
enrolments = Table(
    "enrolments",
    metadata,
    Column("node", Text, primary_key=True),
    Column("script", Text, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("seal_wanted", Boolean, nullable=False),
    Column("sealed", Boolean, nullable=False),
    Column("address", Text),
    Column("claim", Text),
    Column("public_key", Text),
)
bridge = Table(
    "bridge",
    metadata,
    Column("id", Text, primary_key=True),
    Column("data", Text, nullable=False),
)
facts = Table(
    "facts",
    metadata,
    Column("topic", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("value", Text, nullable=False),
)
ledger = Table(
    "ledger",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    Column("at", Double, nullable=False),
    Column("month", Text, nullable=False, index=True),
    *_required(Text, "kind team pool market"),
    Column("part", Text, nullable=False, default=""),
    *_required(BigInteger, "amount on_demand price size", default=0),
    *_required(Double, "seconds gpu_s cpu_s", default=0),
    Column("start", Double),
    Column("gpus", Integer, nullable=False),
    Column("workload", Text, index=True),
    *_optional("attempt node type instance zone"),
    # This index has all that the overview's chart adds up, so it need not read the rows.
    Index("ledger_in_time", "kind", "at", "market", "gpus", "team", "attempt"),
)


def _roll_up(name: str, more_keys: str = "") -> Table:
    """Define a table whose key is a `postings.Key`, and whose values are `postings.Sums`."""
    keys = f"period {more_keys} team pool market kind part type service provider region"
    return Table(
        name,
        metadata,
        *_required(Text, keys, primary_key=True),
        *_required(BigInteger, "amount dollars on_demand compared"),
        *_required(BigInteger, "runs run_cost tasks requests tokens"),
        *_required(Double, "gpu_s cpu_s byte_s bytes"),
    )


totals = _roll_up("totals")  # by day, and again by month
workload_totals = _roll_up("workload_totals", "workload")  # by day
Index("ix_workload_totals_workload", workload_totals.c.workload)
# This holds each member's latest reading, its sums, and its history as a `use_series`.
member_use = Table(
    "member_use",
    metadata,
    Column("attempt", Text, primary_key=True),
    Column("rank", Integer, primary_key=True, autoincrement=False),
    Column("workload", Text, nullable=False, index=True),
    *_required(Double, "at measured_gpu_s busy_gpu_s step_s"),
    *(Column(name, Double) for name in ("gpu", "cpus")),
    *(Column(name, BigInteger) for name in ("gpu_memory", "gpu_memory_total", "memory")),
    Column("series", Text, nullable=False),
)
gpu_use = Table(
    "gpu_use",
    metadata,
    *_required(Text, "day team pool", primary_key=True),
    *_required(Double, "measured_gpu_s busy_gpu_s"),
)
key_use = Table(
    "key_use",
    metadata,
    *_required(Text, "month team service key", primary_key=True),
    *_required(BigInteger, "requests tokens"),
    Column("busy_s", Double, nullable=False),
)
rentals = Table(
    "rentals",
    metadata,
    *_required(Text, "month node", primary_key=True),
    *_required(Text, "team pool"),
    *_optional("cloud machine job_id"),
    *_required(BigInteger, "gpus amount dollars"),
    *_required(Double, "start gpu_s"),
)
# This holds each owned pool's size and price since its cost was last posted.
capacity = Table(
    "capacity",
    metadata,
    Column("pool", Text, primary_key=True),
    Column("since", Double, nullable=False),
    *_required(BigInteger, "gpus others price on_demand"),
)
closings = Table(
    "closings",
    metadata,
    Column("month", Text, primary_key=True),
    Column("at", Double, nullable=False),
    Column("usd_rate", Text),
    *_required(Text, "rule time_zone lines days"),
)
alerts = Table(
    "alerts",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    Column("at", Double, nullable=False),
    *_required(Text, "key kind message details"),
    Column("team", Text),
)
deliveries = Table(
    "deliveries",
    metadata,
    Column("alert", BigInteger, primary_key=True),
    Column("channel", Text, primary_key=True),
    Column("state", Text, nullable=False, index=True),
    Column("tries", Integer, nullable=False),
    Column("due_at", Double, nullable=False),
    Column("error", Text),
)
audit = Table(
    "audit",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    Column("at", Double, nullable=False),
    *_required(Text, "action message"),
    *_required(Text, "actor previous hash", default=""),
    Column("workload", Text, index=True),
    *_optional("team pool node region country details"),
)
audit_head = Table(
    "audit_head",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("rows", BigInteger, nullable=False),
    Column("hash", Text, nullable=False),
)
# This holds the config as it was last loaded, to tell what the next load changes.
settings = Table(
    "settings",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("data", Text, nullable=False),
)
whereabouts = Table(
    "whereabouts",
    metadata,
    *_required(Text, "dataset form pool region country path team", primary_key=True),
    Column("on_prem", Boolean, primary_key=True),
    *_required(Double, "first last"),
    Column("times", BigInteger, nullable=False),
    Column("last_workload", Text),
)


# Neither `tokens` nor `secrets` holds anything that could be used as it stands.
tokens = Table(
    "tokens",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("id", Text, nullable=False, index=True),
    Column("kind", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("grant", Text, nullable=False),
    Column("created_by", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False, index=True),
    Column("revoked_at", Double),
    # This is the digest of the token that it stands for, and ends with.
    Column("parent", Text),
    # For a code, this is the digest of what its holder has to show with it.
    Column("challenge", Text),
)
secrets = Table(
    "secrets",
    metadata,
    Column("team", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("key_id", Text, nullable=False),
    Column("sealed", Text, nullable=False),
    Column("set_by", Text, nullable=False),
    Column("set_at", Double, nullable=False),
)
