"""Keep spend by the minute too, with estimates and judges' calls apart, and keep the chat's conversations."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("spend", sa.Column("estimated_calls", sa.BigInteger(), nullable=False, server_default="0"))
    op.add_column("spend", sa.Column("judge_calls", sa.BigInteger(), nullable=False, server_default="0"))
    op.add_column("spend", sa.Column("judge_nano_usd", sa.Double(), nullable=False, server_default="0"))
    op.create_table(
        "spend_by_minute",
        sa.Column("dimension", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("service", sa.Text(), nullable=False),
        sa.Column("environment", sa.Text(), nullable=False),
        sa.Column("minute", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("runs", sa.BigInteger(), nullable=False),
        sa.Column("model_calls", sa.BigInteger(), nullable=False),
        sa.Column("unpriced_calls", sa.BigInteger(), nullable=False),
        sa.Column("input_tokens", sa.Double(), nullable=False),
        sa.Column("output_tokens", sa.Double(), nullable=False),
        sa.Column("nano_usd", sa.Double(), nullable=False),
        sa.Column("estimated_calls", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("judge_calls", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("judge_nano_usd", sa.Double(), nullable=False, server_default="0"),
        sa.PrimaryKeyConstraint("dimension", "minute", "name", "service", "environment"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "conversations",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("asked_at", sa.Double(), nullable=False),
        sa.Column("title", sa.Text(), nullable=False),
        sa.Column("record", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
