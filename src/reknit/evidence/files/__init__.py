"""Traces, logs and transcripts in files, whatever wrote them. The format is told from the content, not the name."""

from reknit.evidence.files.one_file import Unreadable
from reknit.evidence.files.reading import read_records

__all__ = ["Unreadable", "read_records"]
