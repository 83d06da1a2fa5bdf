"""Recent runs grouped by any attribute: does latency grow with the number of documents?"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import atanh, isfinite, sqrt
from statistics import correlation, fmean, median
from typing import Any, Final

from reknit.common.figures import counted, dollars, elapsed
from reknit.evidence.attributes import label
from reknit.evidence.protocol import RunDetail
from reknit.explain.masking import holds_a_secret
from reknit.protocol import names
from reknit.protocol.records import RunSummary

_GROUPS: Final = 8
_BINS: Final = 4
_FEWEST: Final = 8  # runs, for a trend


def aggregate(details: Sequence[RunDetail], attribute: str) -> Iterator[str]:
    """Lines on the finished runs grouped by an attribute, with any trend of latency or cost."""
    runs = [(detail.run, _attributes(detail)) for detail in details if detail.run.status != "running"]
    known = Counter(key for _, attributes in runs for key in attributes)
    # max_docs is enough for reknit.knob.max_docs.
    key = attribute if attribute in known else next((key for key in known if key.endswith(f".{attribute}")), None)
    if key is None:
        yield f"None of the last {counted(len(runs), 'run')} has the attribute {label(attribute)}."
        settings = (names.PROMPT_PREFIX, names.KNOB_PREFIX)
        offered = sorted(
            known, key=lambda key: key.startswith(("reknit.", "gen_ai.", "otel.")) and not key.startswith(settings)
        )
        yield f"They have: {', '.join(map(label, offered[:25])) or 'none'}."
        return
    if any(holds_a_secret(key, attributes) for _, attributes in runs):  # its values would be listed with no name
        yield f"{key} holds a secret."
        return
    pairs = [(attributes[key], run) for run, attributes in runs if key in attributes]
    yield f"{len(pairs)} of the last {counted(len(runs), 'run')} have {key}."
    groups: defaultdict[Any, list[tuple[Any, RunSummary]]] = defaultdict(list)
    if all(type(value) in (int, float) and isfinite(value) for value, _ in pairs):
        values = sorted(value for value, _ in pairs)
        yield from _trends(key, pairs)
        few = len(set(values)) <= _GROUPS
        for pair in sorted(pairs, key=lambda pair: pair[0]):
            groups[pair[0] if few else _BINS * bisect_left(values, pair[0]) // len(values)].append(pair)
        for group in groups.values():
            yield _row(" to ".join(dict.fromkeys(f"{group[end][0]:.10g}" for end in (0, -1))), group)
        return
    for pair in pairs:
        groups[label(pair[0])].append(pair)
    for value, group in sorted(groups.items(), key=lambda item: -len(item[1]))[:_GROUPS]:
        yield _row(value, group)
    if len(groups) > _GROUPS:
        yield f"And {len(groups) - _GROUPS} rarer values."


def _attributes(detail: RunDetail) -> dict[str, Any]:
    """The run's own span has the last word, and otherwise the earliest that has the attribute."""
    found: dict[str, Any] = {names.SERVICE: detail.run.service}
    for span in sorted(detail.spans, key=lambda span: (span.closes_run, -span.start)):
        found.update(span.attributes)
        if span.version:
            found[names.VERSION] = span.version
    return found


def _row(value: str, group: Sequence[tuple[Any, RunSummary]]) -> str:
    runs = [run for _, run in group]
    costs = [run.cost_usd for run in runs if run.cost_usd is not None]
    return (
        f"{value}: {counted(len(runs), 'run')}, {sum(run.status == 'failed' for run in runs)} failed, "
        f"median {elapsed(median(run.duration for run in runs))}, "
        f"mean {fmean(run.input_tokens + run.output_tokens for run in runs):.0f} tokens "
        f"and cost {dollars(fmean(costs) if len(costs) == len(runs) else None)}"
    )


def _trends(key: str, pairs: Sequence[tuple[float, RunSummary]]) -> Iterator[str]:
    for name, figures in (
        ("Latency", [(value, run.duration) for value, run in pairs]),
        ("Cost", [(value, run.cost_usd) for value, run in pairs if run.cost_usd is not None]),
    ):
        sides = [_ranks(side) for side in zip(*figures, strict=True)]
        if len(figures) >= _FEWEST and all(len(set(side)) > 1 for side in sides):
            strength = correlation(*sides)
            clear = atanh(min(abs(strength), 0.999)) * sqrt((len(figures) - 3) / 1.06) > 2.58  # one chance in 100
            direction = "grows" if strength > 0 else "falls"
            trend = direction if clear else "shows no clear trend"
            yield f"{name} {trend} with {key} (rank correlation {strength:.2f})."


def _ranks(values: Sequence[float]) -> list[int]:
    ordered = sorted(values)
    return [bisect_left(ordered, value) + bisect_right(ordered, value) for value in values]
