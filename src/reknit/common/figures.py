"""Figures as people read them."""

from typing import Final

from reknit.common.time import format_duration

_LEVELS: Final = ("trace", "debug", "info", "warning", "error", "fatal")


def elapsed(seconds: float) -> str:
    return (
        f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s" if seconds < 120 else format_duration(seconds)
    )


def dollars(usd: float | None) -> str:
    if usd is None:
        return "unknown"
    return f"${usd:,.2f}" if usd >= 1 or not usd else f"${usd:.4f}" if usd >= 0.001 else f"${usd:.6f}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def level(severity: int) -> str:
    """Of a log record, by OpenTelemetry's number."""
    return _LEVELS[(severity - 1) // 4] if 1 <= severity <= 24 else "log"
