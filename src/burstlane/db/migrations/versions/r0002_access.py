"""This revision creates the tables of tokens and secrets."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    required = ("kind", "name", "actor", "grant", "created_by")
    op.create_table(
        "tokens",
        sa.Column("digest", _TEXT, primary_key=True),
        sa.Column("id", _TEXT, nullable=False, index=True),
        *(sa.Column(name, _TEXT, nullable=False) for name in required),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False, index=True),
        sa.Column("revoked_at", sa.Double),
        sa.Column("parent", _TEXT),
        sa.Column("challenge", _TEXT),
    )
    op.create_table(
        "secrets",
        sa.Column("team", _TEXT, primary_key=True),
        sa.Column("name", _TEXT, primary_key=True),
        *(sa.Column(name, _TEXT, nullable=False) for name in ("key_id", "sealed", "set_by")),
        sa.Column("set_at", sa.Double, nullable=False),
    )
