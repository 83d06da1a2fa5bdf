"""Incidents' charts, saved before the telemetry behind them is deleted."""

from sqlalchemy import Column, Double, Table, Text

from reknit.store.tables.metadata import metadata

charts = Table(
    "charts",
    metadata,
    Column("incident_id", Text, primary_key=True),
    Column("lease", Text, primary_key=True),  # empty for an incident with no cure
    Column("view", Text, primary_key=True),
    Column("saved_at", Double, nullable=False),
    Column("record", Text, nullable=False),
)
