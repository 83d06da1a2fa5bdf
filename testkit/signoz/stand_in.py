"""A stand-in for SigNoz and its collector, on loopback. It evaluates queries over what it received by OTLP."""

import json
import threading
import time
import uuid
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import grpc

from testkit.signoz.engine import REQUESTS, Query, rows_of
from testkit.signoz.language import Invalid

KEY = "stand-in-admin-key-7f3a"
VIEWER_KEY = "stand-in-viewer-key-91bc"
_ROLES = {KEY: "signoz-admin", VIEWER_KEY: "signoz-viewer"}
_STORES = ("/api/v1/channels", "/api/v2/rules", "/api/v2/dashboards")


class Refusal(Exception):
    pass


class StandIn:
    """`delay` is how long a record takes to become queryable, and `tamper` may change or replace any query's reply."""

    def __init__(self, delay=0.0):
        self.delay = delay
        self.version = "v0.138.0"
        self.down = self.collector_down = False
        self.tamper = lambda body, data: data
        self.tables = {signal: [] for signal in REQUESTS}
        self._examples = {signal: {} for signal in REQUESTS}
        self.stored = {path: {} for path in _STORES}
        self.requests = []  # (method, path, body)
        self.rows_given = 0
        self.processor_seconds = 0.0  # that answering has taken
        self.url = self.grpc = ""
        self._pending = deque()
        self._lock = threading.Lock()

    def ingest(self, signal, request):
        self.add_rows(signal, list(rows_of(signal, request)))

    def add_rows(self, signal, rows):
        with self._lock:
            self._pending.append((time.monotonic() + self.delay, signal, rows))

    def rows(self, signal):
        with self._lock:
            while self._pending and self._pending[0][0] <= time.monotonic():
                _, due, rows = self._pending.popleft()
                self.tables[due] += rows
                self._examples[due].update((_keys_of(row), row) for row in rows)
            return list(self.tables[signal])

    def query(self, body):
        tables = {signal: self.rows(signal) for signal in REQUESTS}
        with self._lock:
            examples = {signal: list(self._examples[signal].values()) for signal in REQUESTS}
        data = Query(tables, examples, body).answer()
        self.rows_given += sum(
            len(result.get("rows") or result.get("data") or ()) for result in data["data"]["results"]
        )
        return self.tamper(body, data)

    def writes(self):
        return [request for request in self.requests if request[0] != "GET" and "query_range" not in request[1]]

    def api(self, method, target, key, body):
        path = urlsplit(target).path
        params = dict(parse_qsl(urlsplit(target).query))
        self.requests.append((method, path, body))
        if self.down:
            raise Refusal(500, "the database is away")
        if path == "/api/v1/version":
            return 200, {"version": self.version, "ee": "Y", "setupCompleted": True}
        if key not in _ROLES:
            raise Refusal(401, f"unauthenticated: {key}")
        if path == "/api/v5/query_range":
            status = 200
            data = self.query(body)
        elif path == "/api/v1/service_accounts/me":
            status = 200
            data = {"name": "reknit", "serviceAccountRoles": [{"role": {"name": _ROLES[key]}}]}
        elif method != "GET" and key != KEY:
            raise Refusal(403, "only editors or admins can access this resource")
        else:
            status, data = self._resource(method, path, params, body)
        return status, {"status": "success", "data": data}

    def _resource(self, method, path, params, body):
        base = next((base for base in _STORES if path.startswith(base)), None)
        identity = base and path.removeprefix(base).strip("/")
        if base is None or (identity and identity not in self.stored[base]):
            raise Refusal(404, "not found")
        store = self.stored[base]
        if method == "GET" and (identity or "dashboards" not in base):
            return 200, store[identity] if identity else list(store.values())
        if method == "GET":
            page = list(store.values())[int(params["offset"]) :][: int(params["limit"])]
            return 200, {"dashboards": [one | {"spec": {}} for one in page], "total": len(store)}
        if method == "DELETE":
            del store[identity]
            return 204, None
        if "rules" in base:
            known = {channel["name"] for channel in self.stored[_STORES[0]].values()}
            if not known.issuperset(body["condition"]["thresholds"]["spec"][0]["channels"]):
                raise Refusal(400, "channels: the following channels do not exist")
        new = identity or str(uuid.uuid4())
        kept = {"name": body["name"], "data": json.dumps(body)} if "channels" in base else body
        store[new] = {"id": new, "createdBy": "reknit", **kept}
        return (204, None) if identity else (201, store[new])


def _keys_of(row):
    return *row["resource"], None, *row["attributes"], *map(type, row["attributes"].values())


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        signoz = self.server.signoz
        began = time.thread_time()
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            if (signal := self.path.removeprefix("/v1/")) in REQUESTS:
                if signoz.collector_down:
                    raise Refusal(500, "the collector is away")
                signoz.ingest(signal, REQUESTS[signal].FromString(content))
                status = 200
                document = None
            else:
                key = self.headers.get("SIGNOZ-API-KEY")
                status, document = signoz.api(self.command, self.path, key, json.loads(content or "null"))
        except (Refusal, Invalid) as error:
            status, message = error.args if isinstance(error, Refusal) else (400, str(error))
            document = {"status": "error", "error": {"message": message, "errors": []}}
        reply = b"" if document is None or status == 204 else json.dumps(document).encode()
        signoz.processor_seconds += time.thread_time() - began
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass


def _grpc_server(signoz):
    server = grpc.server(ThreadPoolExecutor(2))
    for signal, request in REQUESTS.items():
        service = request.DESCRIPTOR.full_name.replace("Export", "").removesuffix("Request")
        export = grpc.unary_unary_rpc_method_handler(
            lambda body, _, signal=signal: signoz.ingest(signal, body) or b"", request.FromString
        )
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {"Export": export})])
    signoz.grpc = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    return server


@contextmanager
def stand_in(delay=0.0, *, with_grpc=False):
    signoz = StandIn(delay)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.signoz = signoz
        server.block_on_close = False
        server.handle_error = lambda *_: None  # a client that gave up waiting
        signoz.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        over_grpc = _grpc_server(signoz) if with_grpc else None
        try:
            yield signoz
        finally:
            server.shutdown()
            if over_grpc:
                over_grpc.stop(0)
