"""What runs have asked of people."""

from sqlalchemy import Column, Double, Table, Text

from reknit.store.tables.metadata import metadata

approvals = Table(
    "approvals",
    metadata,
    Column("id", Text, primary_key=True),
    Column("state", Text, nullable=False, index=True),
    Column("asked_at", Double, nullable=False, index=True),
    Column("expires_at", Double, nullable=False),
    Column("claim", Text),  # of the caller that used it
    Column("record", Text, nullable=False),
)
