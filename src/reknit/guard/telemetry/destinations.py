"""Where telemetry goes: the supervisor, and the collector that the standard variables name."""

import logging
import os
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, Final

from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from reknit.common.background import Unreachable, Worker, not_from_a_worker

INTERVAL: Final = 0.25  # seconds; the supervisor can be no quicker than its evidence
BACKLOG: Final = 25_000  # records of each signal kept for a destination that is away; the oldest go first

Post = Callable[[str, bytes, str], object]  # path, content, content type
Send = Callable[[], object]
Prepare = Callable[[Any], Send]  # encodes a batch once, however often it has to be sent

_log = logging.getLogger("reknit")


class Destination:
    """Each has its own thread and backlog, so that one which is away delays no other."""

    def __init__(self, name: str, signals: dict[str, Prepare], convert: Callable[[Any], Any], batch: int) -> None:
        self.queues: dict[str, deque[Any]] = {
            signal: deque(maxlen=1 if signal == "metrics" else BACKLOG) for signal in signals
        }
        self.worker = Worker(name, self._send_all, INTERVAL)
        self._name = name
        self._signals = signals
        self._convert = convert
        self._unsent: dict[str, Send] = {}
        self._batch = batch
        self._overflowed = False

    def offer(self, signal: str, records: Sequence[Any]) -> None:
        if (queue := self.queues.get(signal)) is None:
            return
        if len(queue) + len(records) > BACKLOG and not (self._overflowed or self.worker.failing):
            self._overflowed = True
            _log.warning("Reknit is dropping telemetry: it comes faster than the %s takes it.", self._name)
        queue.extend(records)

    def _send_all(self) -> None:
        failure = None
        for signal in self.queues:
            try:
                self._send(signal)
            except Unreachable as error:  # a collector may take one signal and refuse another
                failure = error
        if failure:
            raise failure

    def _send(self, signal: str) -> None:
        queue = self.queues[signal]
        for _ in range(len(queue) // self._batch + 2):  # not until empty, which a busy agent's queue never is
            if signal not in self._unsent:
                batch = [queue.popleft() for _ in range(min(len(queue), self._batch))]
                if not batch:
                    return
                records = batch[0] if signal == "metrics" else [self._convert(record) for record in batch]
                self._unsent[signal] = self._signals[signal](records)
            with self.worker.waiting():
                self._unsent[signal]()
            del self._unsent[signal]


def to_supervisor(post: Post) -> dict[str, Prepare]:
    def prepare(signal: str, encode: Callable[[Any], Any], batch: Any) -> Send:
        return partial(post, f"/v1/{signal}", encode(batch).SerializeToString(), "application/x-protobuf")

    encoders: dict[str, Any] = {"traces": encode_spans, "logs": encode_logs, "metrics": encode_metrics}
    return {signal: partial(prepare, signal, encode) for signal, encode in encoders.items()}


def collector_exporters() -> dict[str, Any]:
    """The SDK's exporters, which read the endpoint, headers, certificates and compression for themselves."""

    def setting(signal: str, name: str) -> str:
        specific = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}")
        return (specific or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")).strip()

    exporters = {}
    for signal, module, kind in (("traces", "trace", "Span"), ("logs", "log", "Log"), ("metrics", "metric", "Metric")):
        endpoint = setting(signal, "ENDPOINT")
        if not endpoint or os.environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").strip() == "none":
            continue
        protocol = setting(signal, "PROTOCOL") or ("grpc" if endpoint.rstrip("/").endswith(":4317") else "http")
        package = f"opentelemetry.exporter.otlp.proto.{'grpc' if protocol == 'grpc' else 'http'}"
        exporters[signal] = getattr(import_module(f"{package}.{module}_exporter"), f"OTLP{kind}Exporter")()
    for name in list(logging.root.manager.loggerDict):
        if exporters and name.startswith(("opentelemetry.exporter.otlp", "urllib3.connectionpool")):
            logging.getLogger(name).addFilter(not_from_a_worker)  # they log each retry; we say it once
    return exporters


def to_collector(exporters: dict[str, Any]) -> dict[str, Prepare]:
    said: set[str] = set()

    def prepare(signal: str, batch: Any) -> Send:
        tries = iter(range(2))  # the exporter does not say whether a batch was refused for good

        def send() -> None:
            if exporters[signal].export(batch).name == "SUCCESS":
                return
            if signal not in said:
                said.add(signal)
                _log.warning("Reknit cannot export %s: check the OTEL_EXPORTER_OTLP_* variables.", signal)
            if next(tries, None) is not None:
                raise Unreachable(f"the collector did not take the {signal}")

        return send

    return {signal: partial(prepare, signal) for signal in exporters}
