"""Traces and transcripts in files, whatever wrote them. The format is told from the content, never from the name."""

from reknit.evidence.files.reading import Reader, Unreadable

__all__ = ["Reader", "Unreadable"]
