"""This revision adds what work has really used, and how one server reaches another."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "member_use",
        sa.Column("attempt", _TEXT, primary_key=True),
        sa.Column("rank", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("workload", _TEXT, nullable=False, index=True),
        *_required("at measured_gpu_s busy_gpu_s step_s"),
        *(sa.Column(name, sa.Double) for name in ("gpu", "cpus")),
        *(sa.Column(name, sa.BigInteger) for name in ("gpu_memory", "gpu_memory_total", "memory")),
        sa.Column("series", _TEXT, nullable=False),
    )
    op.create_table(
        "gpu_use",
        *(sa.Column(name, _TEXT, primary_key=True) for name in ("day", "team", "pool")),
        *_required("measured_gpu_s busy_gpu_s"),
    )
    op.add_column("servers", sa.Column("own_url", _TEXT))
    op.add_column("servers", sa.Column("certificate", _TEXT))


def _required(names: str) -> list[sa.Column[float]]:
    return [sa.Column(name, sa.Double, nullable=False) for name in names.split()]
