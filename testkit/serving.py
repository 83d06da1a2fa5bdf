"""A real supervisor on loopback: in this process, where a test can reach into it, or in one of its own."""

import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import httpx2

from reknit.config.model import Config
from reknit.config.tokens import Tokens, load_tokens
from reknit.server.runtime.assembly import open_services
from reknit.server.runtime.run import Server
from reknit.server.services import Services
from testkit.helpers import eventually
from testkit.telemetry import traces_request

PROTOBUF = "application/x-protobuf"


@dataclass
class Served:
    url: str
    grpc: str
    tokens: Tokens
    http: httpx2.Client
    services: Services | None = None
    process: subprocess.Popen | None = None

    def bearer(self, role):
        return {"Authorization": f"Bearer {self.tokens[role]}"}

    def export(self, signal, body, content_type=PROTOBUF, **headers):
        body = body.SerializeToString() if hasattr(body, "SerializeToString") else body
        headers = {name.replace("_", "-"): text for name, text in headers.items()}
        return self.http.post(
            f"/v1/{signal}", content=body, headers={**self.bearer("agent"), "Content-Type": content_type, **headers}
        )

    def send(self, spans):
        self.export("traces", traces_request(spans)).raise_for_status()

    def get(self, path, **params):
        return self.http.get(f"/api/v1/{path}", params=params, headers=self.bearer("viewer")).raise_for_status().json()


def _client(url):
    return httpx2.Client(base_url=url, timeout=120, trust_env=False, verify=False)


@contextmanager
def in_process(folder, config=None, url=None):
    tokens = load_tokens()
    ready = []
    with (
        open_services(config or Config(), url or f"sqlite:///{folder}/reknit.db", tokens) as services,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        server = Server(services, listener, 0, ready.append)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            (addresses,) = eventually(lambda: ready)
            with _client(addresses.url) as http:
                yield Served(addresses.url, addresses.grpc, tokens, http, services=services)
        finally:
            server.should_exit = True
            thread.join()


def serve_command(folder, *options):
    return [sys.executable, "-m", "reknit", "serve", "--data-dir", str(folder / "data"), "--port", "0", *options]


@contextmanager
def own_process(folder, *options):
    with subprocess.Popen(serve_command(folder, *options), cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            banner = "".join(process.stdout.readline() for _ in range(3))
            url, grpc = re.search(r"listening on (\S+).*gRPC +(\S+)", banner, re.DOTALL).groups()
            with _client(url) as http:
                yield Served(url, grpc, load_tokens(), http, process=process)
        finally:
            process.kill()
