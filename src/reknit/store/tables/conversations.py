"""The console's conversations with the chat."""

from sqlalchemy import Column, Double, Table, Text

from reknit.store.tables.metadata import metadata

conversations = Table(
    "conversations",
    metadata,
    Column("id", Text, primary_key=True),
    Column("asked_at", Double, nullable=False),  # of its latest question
    Column("title", Text, nullable=False),
    Column("record", Text, nullable=False),
)
