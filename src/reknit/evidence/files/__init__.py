"""Traces, logs and transcripts in files, whatever wrote them. The format is told from the content, not the name."""

from reknit.evidence.files.reading import Unreadable, read_records

__all__ = ["Unreadable", "read_records"]
