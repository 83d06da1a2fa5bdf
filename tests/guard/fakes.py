"""A simulated supervisor and a simulated model provider, each on a loopback port."""

import base64
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from reknit.protocol import names
from reknit.protocol.leases import Lease, Pull, PullReply

JSON, EVENTS = "application/json", "text/event-stream"


def lease(cure, id="L1", seconds_left=600, holdout=0.0, target_kind="service", target="", **params):
    return Lease(
        id=id,
        cure=cure,
        params=params,
        target_kind=target_kind,
        target=target,
        holdout=holdout,
        seconds_left=seconds_left,
    )


class Server:
    """`answer(path, headers, body)` gives a status, a content type, and bytes or an iterable of them."""

    reply_headers = {}

    def __init__(self, port=0):
        server = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                status, kind, content = server.answer(self.path, self.headers, body)
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.send_header("Retry-After-Ms", "1")
                for name, value in server.reply_headers.items():
                    self.send_header(name, value)
                self.end_headers()
                for chunk in [content] if isinstance(content, bytes) else content:
                    self.wfile.write(chunk)

            def log_message(self, *args):
                pass

        class Listener(ThreadingHTTPServer):
            request_queue_size = 256

            def handle_error(self, request, address):
                """Clients hang up on purpose."""

        self._http = Listener(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()


def as_protobuf(signal, body):
    """Protobuf's own parser refuses a field or a type that OTLP does not have. OTLP's ids are hex, not base64."""

    def with_base64_ids(fields):
        ids = fields.keys() & {"traceId", "spanId", "parentSpanId"}
        return fields | {key: base64.b64encode(bytes.fromhex(fields[key])).decode() for key in ids}

    kinds = {"traces": ExportTraceServiceRequest, "logs": ExportLogsServiceRequest}
    request = kinds.get(signal, ExportMetricsServiceRequest)()
    return ParseDict(json.loads(body, object_hook=with_base64_ids), request).SerializeToString()


def values(attributes):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in attributes}


@dataclass
class Received:
    raw: object
    resource: dict

    def __post_init__(self):
        self.attributes = values(self.raw.attributes)
        self.id, self.parent, self.name = self.raw.span_id.hex(), self.raw.parent_span_id.hex(), self.raw.name
        self.failed = self.raw.status.code == 2

    def __getitem__(self, key):
        return self.attributes[key]

    def __contains__(self, key):
        return key in self.attributes

    def events(self, name=names.CURED_EVENT):
        return [values(event.attributes) for event in self.raw.events if event.name == name]


class Supervisor(Server):
    def __init__(self, port=0):
        self.received, self.logs, self.metrics, self.pulls, self.bodies = [], [], {}, [], []
        self.tokens, self.resources = set(), {}
        self.leases, self.spent, self.status = (), {}, 200
        self.changed = threading.Event()
        super().__init__(port)

    def answer(self, path, headers, body):
        self.tokens.add(headers.get("Authorization"))
        self.bodies.append(body)
        if self.status != 200:
            return self.status, JSON, b"{}"
        if path == "/api/v1/leases/pull":
            return 200, JSON, msgspec.json.encode(self._grant(msgspec.json.decode(body, type=Pull)))
        signal = path.rpartition("/")[2]
        self.take(signal, as_protobuf(signal, body) if headers["Content-Type"] == JSON else body)
        return 200, "application/x-protobuf", b""

    def take(self, signal, body):
        if signal == "traces":
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                resource = self.resources[signal] = values(group.resource.attributes)
                self.received += [Received(span, resource) for scope in group.scope_spans for span in scope.spans]
        elif signal == "logs":
            for group in ExportLogsServiceRequest.FromString(body).resource_logs:
                self.resources[signal] = values(group.resource.attributes)
                self.logs += [record for scope in group.scope_logs for record in scope.log_records]
        else:
            for group in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                self.resources[signal] = values(group.resource.attributes)
                self.metrics |= {metric.name: metric for scope in group.scope_metrics for metric in scope.metrics}

    def _grant(self, pull):
        self.pulls.append(pull)
        if pull.wait:
            self.changed.wait(0.1)
            self.changed.clear()
        elsewhere = {}
        for session, totals in pull.spent.items():
            agents = self.spent.setdefault(session, {})
            agents[pull.agent] = totals
            others = [spent for agent, spent in agents.items() if agent != pull.agent]
            elsewhere[session] = {key: sum(spent[key] for spent in others) for key in totals}
        return PullReply(revision=str(id(self.leases)), leases=self.leases, spent_elsewhere=elsewhere)

    def spans(self, kind=None):
        return [span for span in self.received if kind in (None, span.attributes.get(names.KIND))]

    @property
    def starts(self):
        return list({start.run_id: start for pull in self.pulls for start in pull.starts}.values())


def completion(prompt=1000, output=100, model="gpt-4o", **usage):
    return {
        "id": "c1",
        "object": "chat.completion",
        "created": 1,
        "model": model,
        "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Hello."}}],
        "usage": {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output, **usage},
    }


def reply(body, status=200):
    return status, JSON, json.dumps(body).encode()


def event(data):
    return f"data: {json.dumps(data)}\n\n".encode()


def chunk(text):
    delta = {"index": 0, "delta": {"content": text}, "finish_reason": None}
    return event({"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "gpt-4o", "choices": [delta]})


class Provider(Server):
    def __init__(self):
        self.requests = []
        self.respond = lambda request: reply(completion(model=request["model"]))
        super().__init__()

    def answer(self, path, headers, body):
        self.requests.append(request := json.loads(body))
        return self.respond(request)
