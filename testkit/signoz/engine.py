"""The stand-in's tables, and `/api/v5/query_range` over them. Recorded replies keep it true to SigNoz."""

import json
import re
from collections import defaultdict
from datetime import UTC, datetime
from itertools import count

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from testkit.signoz.language import Invalid, Key, data_type, parse

REQUESTS = {
    "traces": ExportTraceServiceRequest,
    "logs": ExportLogsServiceRequest,
    "metrics": ExportMetricsServiceRequest,
}
_FUNCTIONS = {
    "count_distinct": lambda values: len(set(values)),
    "sum": lambda values: sum(values) if values else None,
    "min": lambda values: min(values, default=None),
    "max": lambda values: max(values, default=None),
    "avg": lambda values: sum(values) / len(values) if values else None,
    "p95": lambda values: sorted(values)[int(0.95 * len(values))] if values else None,
}
_MAX_QUERY_SIZE = 262_144  # ClickHouse's, for SQL that is longer than the filter
_log_ids = count()


def _value(raw):
    kind = raw.WhichOneof("value")
    if kind == "array_value":
        return json.dumps([_value(item) for item in raw.array_value.values], separators=(",", ":"))
    return getattr(raw, kind) if kind else ""


def _pairs(pairs):
    return {pair.key: _value(pair.value) for pair in pairs}


def _rounded(node):
    if isinstance(node, float):
        return round(node, 3) if abs(node) >= 1 else float(f"{node:.3g}")
    if isinstance(node, dict):
        return {key: _rounded(value) for key, value in node.items()}
    return [_rounded(item) for item in node] if isinstance(node, list) else node


def _rfc3339(nanos):
    whole = datetime.fromtimestamp(nanos // 10**9, UTC).strftime("%Y-%m-%dT%H:%M:%S")
    return f"{whole}.{nanos % 10**9:09}".rstrip("0").rstrip(".") + "Z"


def rows_of(signal, request):
    for resource in getattr(request, {"traces": "resource_spans"}.get(signal, f"resource_{signal}")):
        origin = {"resource": {key: str(value) for key, value in _pairs(resource.resource.attributes).items()}}
        if signal == "traces":
            yield from (origin | _span(raw) for group in resource.scope_spans for raw in group.spans)
        elif signal == "logs":
            yield from (origin | _log(raw) for group in resource.scope_logs for raw in group.log_records)
        else:
            for metric in (metric for group in resource.scope_metrics for metric in group.metrics):
                for point in getattr(metric, metric.WhichOneof("data")).data_points:
                    value = getattr(point, "as_int", 0) or getattr(point, "as_double", 0)
                    found = {"metric": metric.name, "timestamp": point.time_unix_nano, "value": value}
                    yield origin | found | {"attributes": _pairs(point.attributes)}


def _span(raw):
    parent = {"traceId": raw.trace_id.hex()} | ({"spanId": raw.parent_span_id.hex()} if raw.parent_span_id else {})
    return {
        "timestamp": raw.start_time_unix_nano,
        "trace_id": raw.trace_id.hex(),
        "span_id": raw.span_id.hex(),
        "parent_span_id": raw.parent_span_id.hex(),
        "name": raw.name,
        "duration_nano": raw.end_time_unix_nano - raw.start_time_unix_nano,
        "has_error": raw.status.code == 2,
        "status_message": raw.status.message,
        "attributes": _pairs(raw.attributes),
        "events": [
            {
                "name": event.name,
                "timeUnixNano": event.time_unix_nano,
                "attributes": {key: str(value) for key, value in _pairs(event.attributes).items()},
            }
            for event in raw.events
        ],
        "links": [parent, *({"traceId": link.trace_id.hex(), "spanId": link.span_id.hex()} for link in raw.links)],
    }


def _log(raw):
    return {
        "timestamp": raw.time_unix_nano or raw.observed_time_unix_nano,
        "id": f"{next(_log_ids):027}",
        "trace_id": raw.trace_id.hex(),
        "span_id": raw.span_id.hex(),
        "body": _value(raw.body),
        "severity_number": raw.severity_number,
        "attributes": _pairs(raw.attributes),
    }


class Query:
    """One request, over the rows that can be seen. `examples` has a row for each set of keys among them.

    A row with `copies` stands for that many, so that a volume need not be stored. It can be counted, but not read.
    """

    def __init__(self, tables, examples, body):
        self.tables = tables
        self.examples = examples
        self.kind = body["requestType"]
        self.warnings = []
        self.start = body["start"] * 10**6
        self.end = body["end"] * 10**6
        self.queries = body["compositeQuery"]["queries"]
        if self.start >= self.end or len(str(body["start"])) != 13:
            raise Invalid("start must be before end, in milliseconds")

    def answer(self):
        specs = [one["spec"] for one in self.queries if one["type"] == "builder_query"]
        if self.kind == "raw":
            results = [self._raw(spec) for spec in specs]
        else:
            found = {spec["name"]: self._aggregate(spec) for spec in specs}
            shown = [(spec, found[spec["name"]]) for spec in specs if not spec.get("disabled")]
            for one in self.queries:
                if one["type"] == "builder_formula":
                    shown.append((specs[0] | one["spec"], _formula(one["spec"]["expression"], found)))
            results = [(self._scalar if self.kind == "scalar" else self._lines)(*pair) for pair in shown]
        warnings = [{"message": message} for message in dict.fromkeys(self.warnings)]
        warning = {"warning": {"message": "Encountered warnings", "warnings": warnings}} if warnings else {}
        return {"type": self.kind, "data": {"results": _rounded(results[::-1])}, **warning}  # in no fixed order

    def _chosen(self, spec):
        signal = spec["signal"]
        table = self.tables[spec["signal"]]
        expression = spec.get("filter", {}).get("expression", "")
        if len(expression) > _MAX_QUERY_SIZE:
            raise Invalid("Max query size exceeded")
        check, keys, traces = parse(signal, expression)
        for key in {(key.name, key.kind): key for key in keys if not key.is_column}.values():
            if not any(key.read(row) is not None for row in self.examples[signal]):
                self.warnings.append(f"key `{key.name}` not found in metadata; querying the underlying data directly.")
        counted = [one.get("expression", "") for one in spec.get("aggregations", ())]
        conditions = [parse(signal, one[8:-1])[1] for one in counted if one.startswith("countIf(")]
        for name in {key.name for some in (keys, *conditions) for key in some if key.is_column and not key.context}:
            if any(name in row["attributes"] for row in self.examples[signal]):
                self.warnings.append(f"Key `{name}` is ambiguous, found 2 different combinations of field context")
        if traces and not any(row["trace_id"] in traces for row in table):
            return []
        end = self.end
        if signal == "metrics":
            name = spec["aggregations"][0]["metricName"]
            end = end - end % (60 * 10**9)
            if not (table := [row for row in table if row["metric"] == name]):
                self.warnings.append(f"metric {name} has never been received. Check the metric name")
        return [row for row in table if self.start <= row["timestamp"] < end and check(row)]

    def _raw(self, spec):
        signal = spec["signal"]
        rows = self._chosen(spec)
        if computed := sum(row.get("copies", 0) for row in rows):
            raise Invalid(f"the stand-in was asked for {computed} rows that it only counts")
        for item in reversed(spec.get("order", ())):
            rows.sort(
                key=Key(signal, item["key"]["name"], item["key"].get("fieldContext", "")).read,
                reverse=item["direction"] == "desc",
            )
        if spec.get("limit", 0) > 10_000:
            raise Invalid("limit exceeds maximum allowed value of 10000")
        shown = []
        for row in rows[spec.get("offset", 0) :][: spec.get("limit", 100)]:
            if keys := _keys(spec, "selectFields"):
                always = ("timestamp", "trace_id", "span_id") if signal == "traces" else ("timestamp", "id")
                data = {name: row[name] for name in always} | {key.name: key.read(row) for key in keys}
            elif signal == "traces":
                data = dict(row)
            else:
                data = {key: value for key, value in row.items() if key not in ("attributes", "resource")}
                data["resources_string"] = row["resource"]
                for kind in ("string", "number", "bool"):
                    data[f"attributes_{kind}"] = {k: v for k, v in row["attributes"].items() if data_type(v) == kind}
            time = _rfc3339(row["timestamp"])
            shown.append({"timestamp": time, "data": data | ({"timestamp": time} if signal == "traces" else {})})
        return {"queryName": spec["name"], "nextCursor": "", "rows": shown or None}

    def _aggregate(self, spec):
        """By (groups, step's start), the value of each aggregation."""
        finest = max(60 if spec["signal"] == "metrics" else 5, (self.end - self.start) // 10**9 // 1500 // 5 * 5)
        step = spec.get("stepInterval", finest)
        if step < finest and self.kind == "time_series":
            self.warnings.append(f"Query {spec['name']} is requesting aggregation interval {step} seconds")
        step = max(step, finest)
        keys = _keys(spec, "groupBy")
        groups = defaultdict(list)
        if self.kind == "scalar" and not keys:
            groups[(), 0] = []
        for row in self._chosen(spec):
            at = row["timestamp"] // 10**9 // step * step * 1000 if self.kind == "time_series" else 0
            groups[tuple(None if (value := key.read(row)) is None else str(value) for key in keys), at].append(row)
        found = {group: [_reduce(spec, one, rows) for one in spec["aggregations"]] for group, rows in groups.items()}
        if spec.get("limit", 0) > 10_000:
            raise Invalid("limit exceeds maximum allowed value of 10000")
        if having := spec.get("having"):
            found = {key: row for key, row in found.items() if row[0] >= int(having["expression"].split(">=")[1])}
        return found

    def _scalar(self, spec, found):
        expressions = [one["expression"] for one in spec["aggregations"]]
        column = expressions.index(spec["order"][0]["key"]["name"]) if "order" in spec else 0
        ordered = sorted(found.items(), key=lambda item: item[1][column] or 0, reverse=True)[: spec.get("limit")]
        is_time = [spec["signal"] == "traces" and one.endswith("timestamp)") for one in expressions]
        data = [
            [*groups, *(_rfc3339(value) if time else value for value, time in zip(values, is_time, strict=True))]
            for (groups, _), values in ordered
        ]
        return {"queryName": spec["name"], "data": data}

    def _lines(self, spec, found):
        aggregations = []
        for index in range(len(spec["aggregations"]) if found else 0):
            series = defaultdict(list)
            for (groups, at), values in found.items():
                if values[index] is not None:
                    series[groups].append({"timestamp": at, "value": values[index]})
            lines = []
            for groups, points in series.items():
                pairs = zip(_keys(spec, "groupBy"), groups, strict=True)
                labels = [{"key": {"name": key.name}, "value": value or ""} for key, value in pairs]
                lines.append({"values": points} | ({"labels": labels} if labels else {}))
            aggregations.append({"index": index, "series": lines})
        return {"queryName": spec["name"], "aggregations": aggregations or None}


def _keys(spec, part):
    return [
        Key(spec["signal"], one["name"], one.get("fieldContext", ""), one.get("fieldDataType", ""))
        for one in spec.get(part, ())
    ]


def _reduce(spec, aggregation, rows):
    if spec["signal"] == "metrics":
        return max(row["value"] for row in rows)
    name, argument = re.fullmatch(r"(\w+)\((.*)\)", aggregation["expression"]).groups()
    if ":" in argument:
        raise Invalid("failed to parse aggregation expression")
    if name in ("count", "countIf"):
        return sum(row.get("copies", 1) for row in filter(parse(spec["signal"], argument)[0], rows))
    if any("copies" in row for row in rows):
        raise Invalid(f"the stand-in cannot work out {name} of rows that it only counts")
    key = Key.written(spec["signal"], argument)
    return _FUNCTIONS[name]([value for row in rows if (value := key.read(row)) is not None])


def _formula(expression, found):
    """A missing count is 0, and a division by it gives no point."""
    top, bottom, factor = re.fullmatch(r"(\w+) / (\w+) \* (\d+)", expression).groups()
    return {key: [found[top].get(key, [0])[0] / row[0] * int(factor)] for key, row in found[bottom].items() if row[0]}
