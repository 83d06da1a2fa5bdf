"""What the budgets that processes share have used."""

from sqlalchemy import Column, Double, Table, Text

from reknit.store.tables.metadata import metadata

shared_spend = Table(
    "shared_spend",
    metadata,
    Column("budget", Text, primary_key=True),  # a digest of the service and its session or day
    Column("spender", Text, primary_key=True),  # a digest of the id of a process or a machine
    Column("at", Double, nullable=False, index=True),
    Column("record", Text, nullable=False),
)
