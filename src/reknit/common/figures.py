"""Shares, sums, counts and elapsed times as text. Every interface writes them through here, so none can disagree."""

from typing import Final

from reknit.common.time import format_duration

_LEVELS: Final = ("trace", "debug", "info", "warning", "error", "fatal")


def percent(share: float) -> str:
    """A share as a percentage: `42%`, or with a decimal under 10% and over 99%, as in `2.5%` and `99.6%`.

    Rounding never turns some into none, or most into all: those are `<0.1%` and `>99.9%`.
    """
    if share < 0:
        return "-" + percent(-share)
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    if 0 < share < 0.1 or 0.99 < share < 1:
        return f"{share:.1%}".replace(".0%", "%")
    return f"{abs(share):.0%}"


def dollars(usd: float | None) -> str:
    """A sum in US dollars, with more decimals the smaller it is. None is `unknown`, and only zero looks free."""
    if usd is None:
        return "unknown"
    if usd < 0:
        return "-" + dollars(-usd)
    if usd >= 1 or usd == 0:
        return f"${abs(usd):,.2f}"
    if usd >= 0.001:
        return f"${usd:.4f}"
    if usd >= 0.000001:
        return f"${usd:.6f}"
    return "<$0.000001"


def rough_dollars(usd: float) -> str:
    """A sum that is only an estimate, to two significant figures, such as `$1,900`."""
    return dollars(float(f"{usd:.2g}")).removesuffix(".00")


def spent(priced_usd: float, *, unpriced: int, estimated: int) -> str:
    """The cost of some calls: `≥ $1.00` if any has no price, and else `≈ $1.00` if any was estimated."""
    if unpriced:
        return f"\N{GREATER-THAN OR EQUAL TO} {dollars(priced_usd)}" if priced_usd else dollars(None)
    return f"\N{ALMOST EQUAL TO} {dollars(priced_usd)}" if estimated else dollars(priced_usd)


def number(value: float) -> str:
    """A count, rounded to a whole number, with its thousands apart."""
    return f"{value:,}" if isinstance(value, int) else f"{value:,.0f}"


def counted(count: int, noun: str) -> str:
    """A count with its noun: `1 run`, `1,200 runs`."""
    plural = "" if count == 1 else "s"
    return f"{number(count)} {noun}{plural}"


def elapsed(seconds: float) -> str:
    """A measured time, such as a span's: `0.4 ms`, `250 ms`, `1.5 s`, `3 min`. `format_duration` is coarser."""
    if 0 < seconds < 0.00095:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return format_duration(seconds)


def level(severity: int) -> str:
    """The name of a log record's level, from OpenTelemetry's severity number."""
    return _LEVELS[(severity - 1) // 4] if 1 <= severity <= 24 else "log"
