"""Telemetry. Records are JSON; columns hold only what queries filter on or add up."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, LargeBinary, PrimaryKeyConstraint, Table, Text

from reknit.store.tables.metadata import Serial, metadata

spans = Table(
    "spans",
    metadata,
    Column("seq", Serial, primary_key=True),  # the order of arrival, which feeds follow
    Column("received", Double, nullable=False, index=True),
    Column("run_id", Text, nullable=False),
    Column("span_id", Text, nullable=False),
    Column("settles", Boolean, nullable=False),  # another instrumentor's: later spans may change what it counts as
    Column("shape", BigInteger, nullable=False),
    Column("start", Double, nullable=False),
    Column("duration", Double, nullable=False),
    Column("run_cost", Double),
    Column("largest_prompt", Double),
    Column("score", Double),
    Column("record", Text, nullable=False),
    Index("ix_spans_identity", "run_id", "span_id", unique=True),
    # Covers the series of every built-in measure, so that none has to read a record.
    Index("ix_spans_series", "shape", "start", "duration", "run_cost", "largest_prompt", "score"),
    sqlite_autoincrement=True,
)

# What many spans have in common: their scope, status and the few names that the built-in measures read.
shapes = Table(
    "shapes",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),  # a hash of the record
    Column("received", Double, nullable=False),
    Column("service", Text, nullable=False, index=True),
    Column("record", Text, nullable=False),
)

runs = Table(
    "runs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("received", Double, nullable=False, index=True),
    Column("trace_id", Text, nullable=False, index=True),
    Column("service", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("session", Text, index=True),
    Column("status", Text, nullable=False),
    Column("started_at", Double, index=True),  # null while it has only scores, or repeats of other runs' calls
    Column("record", Text, nullable=False),
    Index("ix_runs_service", "service", "started_at"),
)


def _spend_columns(period: str) -> list[Column[Any]]:
    return [
        *(Column(name, Text, nullable=False) for name in ("dimension", "name", "service", "environment")),
        Column(period, BigInteger, nullable=False, autoincrement=False),
        Column("runs", BigInteger, nullable=False),
        Column("model_calls", BigInteger, nullable=False),
        Column("unpriced_calls", BigInteger, nullable=False),
        Column("input_tokens", Double, nullable=False),  # whole numbers, in a type that no sum can overflow
        Column("output_tokens", Double, nullable=False),
        Column("nano_usd", Double, nullable=False),
        Column("estimated_calls", BigInteger, nullable=False, server_default="0"),
        Column("judge_calls", BigInteger, nullable=False, server_default="0"),
        Column("judge_nano_usd", Double, nullable=False, server_default="0"),
    ]


# Totals for each hour, by service, model, run name and session.
spend = Table(
    "spend",
    metadata,
    *_spend_columns("hour"),
    PrimaryKeyConstraint("dimension", "name", "service", "environment", "hour"),
    sqlite_with_rowid=False,
)

# The same for each minute, so that a period need not begin on the hour. They go with the telemetry.
spend_by_minute = Table(
    "spend_by_minute",
    metadata,
    *_spend_columns("minute"),
    PrimaryKeyConstraint("dimension", "minute", "name", "service", "environment"),
    sqlite_with_rowid=False,
)

logs = Table(
    "logs",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("received", Double, nullable=False, index=True),
    Column("digest", LargeBinary, nullable=False, unique=True),  # a log record has no id by which to know a repeat
    Column("service", Text, nullable=False),
    Column("time", Double, nullable=False),
    Column("trace_id", Text, index=True),
    Column("record", Text, nullable=False),
    Index("ix_logs_service", "service", "time"),
    sqlite_autoincrement=True,
)

metrics = Table(
    "metrics",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("received", Double, nullable=False, index=True),
    Column("digest", LargeBinary, nullable=False, unique=True),
    Column("service", Text, nullable=False),
    Column("record", LargeBinary, nullable=False),  # OTLP's ResourceMetrics, as it came
)

signals = Table(
    "signals",
    metadata,
    Column("service", Text, primary_key=True),
    Column("environment", Text, primary_key=True),
    Column("signal", Text, primary_key=True),
    Column("received", Double, nullable=False),
)
