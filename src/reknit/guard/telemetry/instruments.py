"""Histograms and sums for one thread to add to. The SDK's take ten times as long, for locks and views."""

from bisect import bisect_left
from dataclasses import replace
from time import time_ns
from typing import Any, Final

from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.metrics.export import AggregationTemporality, Metric, MetricsData

Labels = tuple[tuple[str, str], ...]
_CUMULATIVE: Final = AggregationTemporality.CUMULATIVE


class _Series:
    __slots__ = ("counts", "largest", "smallest", "total")

    def __init__(self, buckets: int, first: float) -> None:
        self.counts = [0] * buckets
        self.total = 0.0
        self.smallest = first
        self.largest = first


class BucketedValues:
    """A histogram for each set of labels."""

    def __init__(self, name: str, unit: str, bounds: tuple[float, ...]) -> None:
        self._name = name
        self._unit = unit
        self._bounds = bounds
        self._started = time_ns()
        self._series: dict[Labels, _Series] = {}

    def record(self, value: float, labels: Labels) -> None:
        """Count one value."""
        series = self._series.get(labels)
        if series is None:
            series = self._series[labels] = _Series(len(self._bounds) + 1, value)
        series.counts[bisect_left(self._bounds, value)] += 1
        series.total += value
        if value < series.smallest:
            series.smallest = value
        elif value > series.largest:
            series.largest = value

    def collect(self, now: int) -> Metric | None:
        """The totals so far; None before the first value."""
        points = [
            export.HistogramDataPoint(
                attributes=dict(labels),
                start_time_unix_nano=self._started,
                time_unix_nano=now,
                count=sum(series.counts),
                sum=series.total,
                bucket_counts=tuple(series.counts),
                explicit_bounds=self._bounds,
                min=series.smallest,
                max=series.largest,
            )
            for labels, series in self._series.items()
        ]
        return Metric(self._name, "", self._unit, export.Histogram(points, _CUMULATIVE)) if points else None


class SummedValues:
    """A sum for each set of labels."""

    def __init__(self, name: str, unit: str, *, monotonic: bool = True) -> None:
        self._name = name
        self._unit = unit
        self._monotonic = monotonic
        self._started = time_ns()
        self._sums: dict[Labels, int] = {}

    def add(self, amount: int, labels: Labels) -> None:
        """Add to the sum."""
        self._sums[labels] = self._sums.get(labels, 0) + amount

    def collect(self, now: int) -> Metric | None:
        """The totals so far; None before the first amount."""
        points = [export.NumberDataPoint(dict(key), self._started, now, total) for key, total in self._sums.items()]
        return Metric(self._name, "", self._unit, export.Sum(points, _CUMULATIVE, self._monotonic)) if points else None


class DeltaConverter:
    """Turns each set of totals into what was added since the set before, for a receiver that asks for that."""

    def __init__(self) -> None:
        self._previous: dict[tuple[str, Labels], Any] = {}

    def convert(self, totals: MetricsData) -> MetricsData:
        """A sum that can fall stays cumulative, as OpenTelemetry's exporters have it."""
        [resource] = totals.resource_metrics
        [scope] = resource.scope_metrics
        metrics = [delta for metric in scope.metrics if (delta := self._metric(metric)).data.data_points]
        return MetricsData([replace(resource, scope_metrics=[replace(scope, metrics=metrics)])])

    def _metric(self, metric: Metric) -> Metric:
        data: Any = metric.data
        if not getattr(data, "is_monotonic", True):
            return metric
        points = [delta for point in data.data_points if (delta := self._point(metric.name, point))]
        delta_data = replace(data, data_points=points, aggregation_temporality=AggregationTemporality.DELTA)
        return replace(metric, data=delta_data)

    def _point(self, name: str, point: Any) -> Any:
        """None if nothing was added."""
        key = name, tuple(point.attributes.items())
        before = self._previous.get(key)
        self._previous[key] = point
        if before is None:
            return point
        point = replace(point, start_time_unix_nano=before.time_unix_nano)
        if isinstance(point, export.NumberDataPoint):
            return replace(point, value=point.value - before.value) if point.value != before.value else None
        counts = [now - then for now, then in zip(point.bucket_counts, before.bucket_counts, strict=True)]
        if not any(counts):
            return None
        return replace(point, count=sum(counts), sum=point.sum - before.sum, bucket_counts=counts, min=None, max=None)
