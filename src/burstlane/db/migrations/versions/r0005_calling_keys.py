"""This revision adds what each calling key has used of each service."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_table(
        "key_use",
        *(sa.Column(name, _TEXT, primary_key=True) for name in ("month", "team", "service", "key")),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("requests", "tokens")),
        sa.Column("busy_s", sa.Double, nullable=False),
    )
