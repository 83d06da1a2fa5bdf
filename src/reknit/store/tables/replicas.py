"""What replicas pass to each other. None of it outlives its use, so a backup leaves it out."""

from sqlalchemy import Boolean, Column, Double, Table, Text

from reknit.store.tables.metadata import Serial, metadata

# What agents have told one replica, for the others.
pulls = Table(
    "pulls",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("sender", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("record", Text, nullable=False),
)

# What a replica has asked the leader to do. Its name in the database is that of revision 0001.
leader_calls = Table(
    "errands",
    metadata,
    Column("id", Text, primary_key=True),
    Column("at", Double, nullable=False),
    Column("taken", Boolean, nullable=False),
    Column("request", Text, nullable=False),
    Column("reply", Text),
)

# The console's sign-in links and sessions. Its name in the database is that of revision 0001.
console_sessions = Table(
    "passes",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("record", Text, nullable=False),
)

# The latest forks and searches that were started through the API.
jobs = Table(
    "jobs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("started_at", Double, nullable=False),
    Column("outline", Text, nullable=False),  # for lists, since a result can be large
    Column("record", Text, nullable=False),
)
