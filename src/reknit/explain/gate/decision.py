"""A gate's checks together, and the baseline that a scan's JSON holds."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal

import msgspec

from reknit.explain.gate.limits import GateLimit, check_limit
from reknit.explain.gate.metrics import GateCheck, GatedRun
from reknit.explain.gate.regressions import compare
from reknit.explain.scan import Scan

_LARGEST: Final = 2**29  # bytes of a saved scan, which hold about a million runs
_OPENING: Final = re.compile(r'\s*\{\s*"runs"\s*:')


@dataclass(frozen=True, slots=True)
class GateDecision:
    """Whether a scan passes, and why."""

    result: Literal["passed", "failed", "unknown"]
    checks: list[GateCheck]


class _SavedScan(msgspec.Struct):
    runs: msgspec.Raw
    duplicate_spans: int  # which no export has


def gated_runs(found: Scan) -> list[GatedRun]:
    """A scan's runs, with only what a gate reads."""
    return [GatedRun(**{name: getattr(run, name) for name in GatedRun.__slots__}) for run in found.runs]


def saved_runs(path: Path) -> list[GatedRun] | None:
    """The runs in the output of `scan --json`, or None if this is not that. Raises ValueError if it is of no use."""
    try:
        text = _json_text(path)
    except (OSError, ValueError):
        return None
    try:
        saved = msgspec.json.decode(text, type=_SavedScan, strict=False)
    except (ValueError, RecursionError) as error:
        if _OPENING.match(text) and '"priced_usd":' in text:
            raise ValueError(f"{path}: this saved scan is damaged ({error}). Scan its files again.") from None
        return None
    try:
        return msgspec.json.decode(saved.runs, type=list[GatedRun], strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path}: this scan lacks what a gate reads ({error}). Scan its files again.") from None


def _json_text(path: Path) -> str:
    """A file's text, if it begins as a scan's JSON does; a shell may have saved that as UTF-16. Otherwise nothing."""
    with path.open("rb") as file:
        head = file.read(4096)
        encoding = json.detect_encoding(head)
        is_object = head.decode(encoding, errors="ignore").lstrip().startswith("{")
        return (head + file.read()).decode(encoding) if is_object and path.stat().st_size < _LARGEST else ""


def decide(runs: Sequence[GatedRun], limits: Sequence[GateLimit], baseline: Sequence[GatedRun] | None) -> GateDecision:
    """Check every limit, and compare with the baseline if there is one."""
    checks = [check_limit(limit, runs) for limit in limits]
    compared = [] if baseline is None else list(compare(runs, baseline))
    results = {check.result for check in (*checks, *compared)}
    if compared and all(check.result == "skipped" for check in compared):
        results.add("unknown")
    if "failed" in results:
        return GateDecision("failed", checks + compared)
    return GateDecision("unknown" if "unknown" in results else "passed", checks + compared)
