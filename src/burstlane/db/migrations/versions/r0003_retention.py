"""This revision records when each workload ended, and which of its parts have expired."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
_NEXT = sa.text("SELECT id, data FROM workloads WHERE id > :after ORDER BY id LIMIT 1000")
_SET = sa.text("UPDATE workloads SET ended_at = :at WHERE id = :id")


def upgrade() -> None:
    op.add_column("workloads", sa.Column("ended_at", sa.Double))
    connection, after = op.get_bind(), ""
    while rows := connection.execute(_NEXT, {"after": after}).all():
        ends = [{"id": row.id, "at": json.loads(row.data).get("ended_at")} for row in rows]
        connection.execute(_SET, ends)
        after = rows[-1].id
    op.create_index("workloads_by_end", "workloads", ["ended_at", "id"])
    op.create_table(
        "expiries",
        sa.Column("workload", _TEXT, primary_key=True),
        sa.Column("part", _TEXT, primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("deleted", sa.Boolean, nullable=False, index=True),
    )
