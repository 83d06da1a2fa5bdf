"""Real `reknit serve` processes on one PostgreSQL, behind a simulated load balancer."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import Any

import httpx2

from reknit.demo.harness.processes import DemoError, Sandbox, free_port

_PASSED_ON = ("authorization", "content-type", "content-encoding", "retry-after")


class Cluster(Sandbox):
    """Its `url` sends each request to the next replica in turn, which is harder on them than sticky sessions are."""

    def __init__(
        self, config: Mapping[str, Any], database_url: str, variables: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(config, variables)
        self._database_url = database_url
        self.urls: dict[str, str] = {}  # of the replicas that a health check would pass
        self._ports: dict[str, int] = {}
        self._turns = count()
        self._http = httpx2.Client(trust_env=False, timeout=20, limits=httpx2.Limits(max_connections=None))
        self._balancer = ThreadingHTTPServer(("127.0.0.1", self._port), self._handler())
        threading.Thread(target=self._balancer.serve_forever, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._balancer.shutdown()
        self._balancer.server_close()
        super().__exit__()

    def start_replica(self, name: str) -> None:
        port = self._ports[name] = free_port()
        self.start_supervisor("--database-url", self._database_url, name=name, port=port)
        self.urls[name] = f"http://127.0.0.1:{port}"

    def kill(self, name: str) -> None:
        self.urls.pop(name, None)
        super().kill(name)

    def stop(self, name: str) -> str:
        """As a rolling restart does. Gives its log, once it has gone."""
        child = self._children[name]
        del self.urls[name]
        os.kill(child.pid, signal.SIGTERM)
        with contextlib.suppress(DemoError):
            while True:
                child.check()
                time.sleep(0.05)
        self.kill(name)
        return child.output()

    def freeze(self, name: str) -> None:
        del self.urls[name]
        os.kill(self._children[name].pid, signal.SIGSTOP)

    def thaw(self, name: str) -> None:
        os.kill(self._children[name].pid, signal.SIGCONT)
        self.urls[name] = f"http://127.0.0.1:{self._ports[name]}"

    def leader(self) -> str | None:
        """By each replica's own account."""
        for name, url in list(self.urls.items()):
            with contextlib.suppress(httpx2.HTTPError):
                reply = self._http.get(f"{url}/api/v1/status", headers=self.bearer("viewer")).raise_for_status()
                if reply.json()["replica"]["leading"]:
                    return name
        return None

    def bearer(self, role: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.tokens[role]}"}

    def _handler(self) -> type[BaseHTTPRequestHandler]:
        cluster = self

        class Forward(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                urls = list(cluster.urls.values())
                headers = {name: self.headers[name] for name in _PASSED_ON if name in self.headers}
                try:
                    url = urls[next(cluster._turns) % len(urls)] + self.path
                    reply = cluster._http.request(self.command, url, content=body, headers=headers)
                except (httpx2.HTTPError, ZeroDivisionError):
                    reply = httpx2.Response(502)
                with contextlib.suppress(OSError):
                    self.send_response(reply.status_code)
                    for name in reply.headers.keys() & {"content-type", "retry-after"}:
                        self.send_header(name, reply.headers[name])
                    self.send_header("content-length", str(len(reply.content)))
                    self.end_headers()
                    self.wfile.write(reply.content)

            do_POST = do_GET

            def log_message(self, *_: Any) -> None:
                pass

        return Forward
