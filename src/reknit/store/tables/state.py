"""The supervisor's own state. Records are JSON; columns hold only what queries filter on."""

from sqlalchemy import Column, Double, Table, Text

from reknit.store.tables.metadata import Serial, metadata

incidents = Table(
    "incidents",
    metadata,
    Column("id", Text, primary_key=True),
    Column("service", Text, nullable=False),
    Column("opened_at", Double, nullable=False, index=True),
    Column("closed_at", Double, index=True),
    Column("record", Text, nullable=False),
)

rollouts = Table(
    "rollouts",
    metadata,
    Column("id", Text, primary_key=True),
    Column("started_at", Double, nullable=False, index=True),
    Column("ended_at", Double, index=True),
    Column("record", Text, nullable=False),
)

starts = Table(
    "starts",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("received", Double, nullable=False, index=True),
    Column("record", Text, nullable=False),
    sqlite_autoincrement=True,
)

outbox = Table(
    "outbox",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("due", Double, nullable=False),
    Column("record", Text, nullable=False),
    sqlite_autoincrement=True,
)

actions = Table(
    "actions",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("record", Text, nullable=False),
)

# Learned baselines, silences and the pause switch.
memory = Table(
    "memory",
    metadata,
    Column("key", Text, primary_key=True),
    Column("record", Text, nullable=False),
)
