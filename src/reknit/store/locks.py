"""Reknit's advisory locks on PostgreSQL, and the ending of sessions that have frozen with one."""

from typing import Final

from sqlalchemy import text

FROZEN_SESSION_TIMEOUT_SECONDS: Final = 5.0  # seconds, with a session that holds a lock and says nothing
BEAT: Final = 0.5  # seconds between looks for one

# The locks are the database's, and each schema may hold a Reknit.
_SCHEMA: Final = "(hashtext('reknit ' || current_schema()) & 2147483647)"
_WRITE: Final = 1
_LEAD: Final = 2
_OURS: Final = f"""
    locktype = 'advisory' AND classid = CAST({_SCHEMA} AS oid) AND objsubid = 2
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""

# Listeners hear of the write when it commits, so that an idle replica need not keep asking.
BEGIN_WRITE: Final = text(f"SELECT pg_advisory_xact_lock({_SCHEMA}, {_WRITE}), pg_notify('reknit', '')")
LISTEN: Final = text("LISTEN reknit")
TAKE_LEAD: Final = text(f"SELECT pg_try_advisory_lock({_SCHEMA}, {_LEAD})")
LEAD_TAKEN: Final = text(f"SELECT count(*) > 0 FROM pg_locks WHERE {_OURS} AND objid = {_LEAD} AND granted")
# A timeout in the holder's own session would miss one that froze halfway through sending a statement.
EVICT: Final = text(f"""
    WITH locks AS (SELECT pid, objid, granted FROM pg_locks WHERE {_OURS})
    SELECT pg_terminate_backend(pid) FROM locks JOIN pg_stat_activity USING (pid)
    WHERE granted AND pid <> pg_backend_pid() AND wait_event_type = 'Client'
    AND state_change < clock_timestamp() - interval '{FROZEN_SESSION_TIMEOUT_SECONDS} seconds'
    AND (objid <> {_WRITE} OR EXISTS (SELECT FROM locks WHERE NOT granted))""")
