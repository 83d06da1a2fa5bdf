"""SigNoz as a source for the evidence contract: the stand-in, and a real one if the variables name it."""

import json
import os
import re
import secrets
import time
from contextlib import closing, contextmanager
from unittest.mock import patch

import httpx2

from reknit.config.signoz import SigNoz
from reknit.evidence.signoz.queries import COUNT, GUARD_METRIC, metric, query
from reknit.evidence.signoz.source import SigNozEvidence
from testkit.helpers import eventually
from testkit.signoz import openapi
from testkit.signoz.stand_in import VIEWER_KEY, stand_in
from testkit.telemetry import logs_request, metrics_request, pairs, traces_request

# The live suite writes made-up telemetry, so it takes the collector's address too: nobody sets that by chance.
LIVE = {name: os.environ.get(f"SIGNOZ_{name.upper()}") for name in ("url", "api_key", "otlp_http")}
IS_LIVE = all(LIVE.values())
MARK = "reknit.test"


class Marking(httpx2.HTTPTransport):
    """Confines every query to one test's own records, so that a SigNoz which holds others seems empty."""

    def __init__(self, mark):
        super().__init__()
        self.mark = mark
        self.down = False
        self.exchanges = []

    def handle_request(self, request):
        if self.down:
            raise httpx2.ConnectError("switched off by the test")
        if not request.url.path.endswith("query_range"):
            return super().handle_request(request)
        body = json.loads(request.content)
        for spec in (one["spec"] for one in body["compositeQuery"]["queries"] if one["type"] == "builder_query"):
            if re.fullmatch(r"span.trace_id = '\w+' AND \([^()]*\)", spec.get("filter", {}).get("expression", "")):
                continue  # the supervisor's own spans, which carry no mark
            own = f"{'' if spec['signal'] == 'metrics' else 'resource.'}{MARK} = '{self.mark}'"
            spec["filter"] = {"expression": f"{own} AND ({spec['filter']['expression']})" if "filter" in spec else own}
        key = {"SIGNOZ-API-KEY": request.headers["SIGNOZ-API-KEY"]}
        marked = httpx2.Request("POST", request.url, json=body, headers=key, extensions=request.extensions)
        reply = super().handle_request(marked)
        if self.exchanges is not None:
            self.exchanges.append({"request": body, "reply": json.loads(reply.read())})
        return reply


def guard_metric(service, time):
    request = metrics_request(service)
    (one,) = request.resource_metrics[0].scope_metrics[0].metrics
    one.name = GUARD_METRIC
    one.sum.aggregation_temporality = 2
    one.sum.data_points[0].time_unix_nano = int(time) * 10**9
    return request


class Source:
    """Its clock stands still until the test moves it."""

    def __init__(self, url, key, otlp, *, now=None, mark=None, server=None, timeout=120, beat=None):
        self.server = server
        self._otlp = otlp
        self._now = now or time.time() // 60 * 60
        with patch.dict(os.environ, SIGNOZ_API_KEY=key):
            settings = SigNoz(url=url, otlp=otlp, poll="0.1s")
            self.evidence = SigNozEvidence(settings, self.now, timeout=timeout, beat=beat)
        self.client = self.evidence.client
        self.transport = Marking(mark or secrets.token_hex(6))
        self.client._http._transport = self.transport
        self._sent = {"traces": 0, "logs": 0}

    def close(self):
        self.evidence.close()

    def now(self):
        return self._now

    def wait(self, seconds):
        self._now += seconds

    def send(self, spans=(), logs=(), metrics_of=None):
        window = self._now - 2 * 86_400, self._now + 3600
        self._post("traces", traces_request(spans).resource_spans, traces_request([]))
        self._post("logs", logs_request(logs).resource_logs, logs_request([]))
        if metrics_of:
            request = guard_metric(metrics_of, self._now)
            self._post("metrics", request.resource_metrics, type(request)())
        if self.server:
            return
        self._sent = {"traces": self._sent["traces"] + len(spans), "logs": self._sent["logs"] + len(logs)}
        asked = [query(signal, True, COUNT, signal=signal) for signal in self._sent]
        eventually(lambda: self.client.scalars(*window, *asked) == [[[count]] for count in self._sent.values()])
        if metrics_of:
            eventually(lambda: self.client.lines(self._now - 60, self._now + 60, metric("A", GUARD_METRIC))[0])

    @contextmanager
    def failing(self):
        self.transport.down = True
        yield
        self.transport.down = False

    def _post(self, signal, resources, request):
        if not resources:
            return
        for resource in resources:
            resource.resource.attributes.extend(pairs({MARK: self.transport.mark}))
        getattr(request, request.DESCRIPTOR.fields[0].name).extend(resources)
        headers = {"Content-Type": "application/x-protobuf"}
        url = f"{self._otlp}/v1/{signal}"
        content = request.SerializeToString()
        httpx2.post(url, content=content, headers=headers, timeout=120, trust_env=False).raise_for_status()


@contextmanager
def simulated(request=None, **options):
    with stand_in() as server:
        with closing(Source(server.url, VIEWER_KEY, server.url, server=server, **options)) as source:
            yield source
        openapi.check_all(server.requests)


@contextmanager
def live(request=None, **options):
    with closing(Source(LIVE["url"], LIVE["api_key"], LIVE["otlp_http"], **options)) as source:
        yield source
