"""Metrics, derived from finished spans off the caller's thread."""

from collections import defaultdict
from functools import lru_cache
from time import time_ns
from typing import Any, Final

from opentelemetry.sdk.metrics.export import MetricsData, ResourceMetrics, ScopeMetrics
from opentelemetry.sdk.resources import Resource

from reknit.guard.telemetry.instruments import BucketedValues, Labels, SummedValues
from reknit.guard.telemetry.sdk import SCOPE
from reknit.guard.telemetry.spans import ATTEMPT, CLIENT_RETRIES, LiveSpan
from reknit.protocol import names

_MOST_VALUES: Final = 100  # of one label; later ones become "other"
_SECONDS: Final = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
_TOKENS: Final = tuple(4**power for power in range(1, 12))
_DOLLARS: Final = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)


class Metrics:
    """One guard's histograms and counters."""

    def __init__(self, resource: Resource) -> None:
        self._resource = resource
        self._values: defaultdict[str, set[str]] = defaultdict(set)
        self._known_labels = lru_cache(maxsize=1024)(self._bounded_labels)
        self._instruments: list[BucketedValues | SummedValues] = []

        def histogram(name: str, unit: str, bounds: tuple[float, ...]) -> BucketedValues:
            instrument = BucketedValues(name, unit, bounds)
            self._instruments.append(instrument)
            return instrument

        def counter(name: str, unit: str, *, monotonic: bool = True) -> SummedValues:
            instrument = SummedValues(name, unit, monotonic=monotonic)
            self._instruments.append(instrument)
            return instrument

        self._tokens = histogram("gen_ai.client.token.usage", "{token}", _TOKENS)
        self._cost = histogram(names.COST, "{USD}", _DOLLARS)
        self._model_seconds = histogram("gen_ai.client.operation.duration", "s", _SECONDS)
        self._tool_seconds = histogram("reknit.tool.duration", "s", _SECONDS)
        self._run_seconds = histogram("reknit.run.duration", "s", _SECONDS)
        self._tool_errors = counter("reknit.tool.errors", "{call}")
        self._retries = counter("reknit.retries", "{call}")
        counter("reknit.guard.up", "{process}", monotonic=False).add(1, ())

    def add(self, span: LiveSpan) -> None:
        """Count a finished span, unless it is a fork's."""
        found = span.attributes
        if names.FORK_OF in found:
            return
        kind = found.get(names.KIND)
        seconds = max(span.ended - span.started, 0) / 1e9
        if kind == names.RUN:
            self._run_seconds.record(seconds, self._labels(found, names.RUN_NAME, names.ERROR_TYPE))
            return
        if kind == names.TOOL_CALL:
            labels = self._labels(found, names.TOOL, names.ERROR_TYPE)
            self._tool_seconds.record(seconds, labels)
            if span.error is not None and names.BLAMELESS not in found:
                self._tool_errors.add(1, labels)
        elif kind == names.MODEL_CALL:
            labels = self._labels(found, names.OPERATION, names.PROVIDER, names.REQUEST_MODEL, names.ERROR_TYPE)
            self._model_seconds.record(seconds, labels)
            if names.INPUT_TOKENS in found:
                self._tokens.record(found[names.INPUT_TOKENS], (*labels, ("gen_ai.token.type", "input")))
                self._tokens.record(found[names.OUTPUT_TOKENS], (*labels, ("gen_ai.token.type", "output")))
                if names.COST in found:
                    self._cost.record(found[names.COST], labels)
        elif names.JUDGE_COST in found:
            labels = self._labels({names.REQUEST_MODEL: found[names.JUDGE_MODEL]}, names.REQUEST_MODEL)
            self._cost.record(found[names.JUDGE_COST], (*labels, (names.OPERATION, "judge")))
        if retries := (ATTEMPT in found) + found.get(CLIENT_RETRIES, 0):
            self._retries.add(retries, self._labels(found, names.TOOL, names.REQUEST_MODEL))

    def collect(self) -> MetricsData:
        """The totals so far."""
        now = time_ns()
        metrics = [metric for instrument in self._instruments if (metric := instrument.collect(now))]
        return MetricsData([ResourceMetrics(self._resource, [ScopeMetrics(SCOPE, metrics, "")], "")])

    def _labels(self, found: dict[str, Any], *keys: str) -> Labels:
        return self._known_labels(keys, tuple(map(found.get, keys)))

    def _bounded_labels(self, keys: tuple[str, ...], values: tuple[Any, ...]) -> Labels:
        labels = []
        for key, value in zip(keys, values, strict=True):
            if value is not None:
                known = self._values[key]
                if len(known) < _MOST_VALUES:
                    known.add(value)
                labels.append((key, value if value in known else "other"))
        return tuple(labels)
