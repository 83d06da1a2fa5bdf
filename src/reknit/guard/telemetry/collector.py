"""Sending to the collector that the standard OTEL_EXPORTER_OTLP_* variables name."""

import gzip
import logging
import os
import ssl
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Final

import httpx2
from opentelemetry.sdk.resources import Resource
from opentelemetry.util.re import parse_env_headers

from reknit.common.background import Unreachable, not_from_a_worker
from reknit.guard.telemetry import application, otlp_json, sdk
from reknit.guard.telemetry.destinations import SIGNALS, Prepare, Send
from reknit.guard.telemetry.instruments import DeltaConverter

_INSTALL: Final = "pip install opentelemetry-exporter-otlp"
_LANGFUSE_PATH: Final = "/api/public/otel"  # it adds up the usage of every span
_JSON_RETRIES: Final = 15  # about half a minute, which the SDK's exporter takes over its three tries
_log = logging.getLogger("reknit")


def _is_switched_off() -> bool:
    """Whether OTEL_SDK_DISABLED says that this process sends nothing to a collector."""
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def protocol(signal: str) -> str | None:
    """How a signal goes to the collector, `http` or `grpc`, or None if it does not."""
    endpoint = _setting(signal, "ENDPOINT")
    if not endpoint or os.environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").strip() == "none":
        return None
    implied = "grpc" if endpoint.rstrip("/").endswith(":4317") else "http"
    return "grpc" if (_setting(signal, "PROTOCOL") or implied) == "grpc" else "http"


class CollectorClient:
    """Sends each signal through the SDK's exporter or, where that is not installed, as JSON over HTTP."""

    def __init__(self, resource: Resource) -> None:
        self.signals: dict[str, Prepare] = {}
        self.traces_endpoint: str | None = None
        self._resource = resource
        self._reported: set[str] = set()
        if _is_switched_off():
            return
        for signal in SIGNALS:
            if (transport := protocol(signal)) is not None:
                self._add(signal, transport)
        for name in list(logging.root.manager.loggerDict):
            if self.signals and name.startswith(("opentelemetry.exporter.otlp", "urllib3.connectionpool")):
                logging.getLogger(name).addFilter(not_from_a_worker)  # they log each retry; we say it once

    def _add(self, signal: str, transport: str) -> None:
        try:
            exporter = sdk.exporter_class(transport, signal)()
        except ImportError:
            if transport == "grpc":
                _log.warning("Reknit cannot export %s over gRPC without its exporter: %s", signal, _INSTALL)
                return
            exporter = _JsonExporter(signal)
            self.signals[signal] = partial(self._as_json, signal, exporter)
        else:
            self.signals[signal] = partial(self._through_sdk, signal, exporter)
        if signal == "metrics" and _setting(signal, "TEMPORALITY_PREFERENCE").lower() in ("delta", "lowmemory"):
            send_totals = self.signals[signal]
            converter = DeltaConverter()
            self.signals[signal] = lambda totals: send_totals(converter.convert(totals))
        if signal == "traces":
            self.traces_endpoint = getattr(exporter, "_endpoint", None)
            if _LANGFUSE_PATH in _setting(signal, "ENDPOINT"):
                prepare = self.signals[signal]
                self.signals[signal] = lambda spans: prepare(list(map(application.without_repeated_usage, spans)))

    def _as_json(self, signal: str, exporter: "_JsonExporter", batch: Any) -> Send:
        bodies = deque(otlp_json.encode_in_parts(signal, self._resource, batch))

        def export() -> bool:
            while bodies and exporter.post(bodies[0]):
                bodies.popleft()
            return not bodies

        advice = f" If the collector takes only protobuf: {_INSTALL}"
        return self._with_retries(signal, export, _JSON_RETRIES, advice)

    def _through_sdk(self, signal: str, exporter: Any, batch: Any) -> Send:
        if signal == "traces":
            batch = [sdk.readable_span(span, self._resource) for span in batch]
        elif signal == "logs":
            batch = [sdk.readable_log(entry, self._resource) for entry in batch]
        return self._with_retries(signal, lambda: exporter.export(batch).name == "SUCCESS", 2)  # and its own

    def _with_retries(self, signal: str, export: Callable[[], bool], count: int, advice: str = "") -> Send:
        """An exporter does not say whether a batch was refused for good, so it is dropped in the end."""
        retries = iter(range(count))

        def send() -> None:
            if export():
                return
            if signal not in self._reported:
                self._reported.add(signal)
                _log.warning("Reknit cannot export %s: check the OTEL_EXPORTER_OTLP_* variables.%s", signal, advice)
            if next(retries, None) is not None:
                raise Unreachable(f"the collector did not take the {signal}")

        return send


class _JsonExporter:
    """OTLP over HTTP in JSON, with the settings that the SDK's exporter would read."""

    def __init__(self, signal: str) -> None:
        self._signal = signal
        self._client: httpx2.Client | None = None
        own = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT", "").strip()
        self._endpoint = own or f"{_setting(signal, 'ENDPOINT').rstrip('/')}/v1/{signal}"

    def post(self, body: bytes) -> bool:
        """Whether the collector took it."""
        headers = {"content-type": otlp_json.CONTENT_TYPE}
        if _setting(self._signal, "COMPRESSION").lower() == "gzip":
            headers["content-encoding"] = "gzip"
            body = gzip.compress(body, 1)
        try:
            self._client = self._client or self._connect()
            return self._client.post(self._endpoint, content=body, headers=headers).is_success
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError):
            return False

    def _connect(self) -> httpx2.Client:
        setting = partial(_setting, self._signal)
        trust = ssl.create_default_context(cafile=setting("CERTIFICATE") or None)
        if certificate := setting("CLIENT_CERTIFICATE"):
            trust.load_cert_chain(certificate, setting("CLIENT_KEY") or None)
        headers = parse_env_headers(setting("HEADERS"), liberal=True)
        return httpx2.Client(headers=dict(headers), verify=trust, timeout=float(setting("TIMEOUT") or 10))


def _setting(signal: str, name: str) -> str:
    own = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}")
    return (own or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")).strip()
