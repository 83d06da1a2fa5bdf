import asyncio
import os
import socket
import subprocess
import sys

import grpc
import httpx2
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from reknit.common.background import Unreachable
from reknit.config.model import Config
from reknit.config.tokens import load_tokens
from reknit.guard.client.connection import Connection
from reknit.server.runtime.assembly import open_services
from reknit.server.runtime.run import ServeOptions, Server
from reknit.server.runtime.tls import Certificate, TlsError
from testkit.telemetry import guarded_run, traces_request
from tests.operations.processes import reknit, supervisor

AGENT = "import reknit\nreknit.init(service='over-tls')\nwith reknit.run('answer'): pass"


def issue(folder):
    """A new private authority, and a certificate from its intermediate."""
    authority = trustme.CA()
    leaf = authority.create_child_ca().issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    leaf.private_key_pem.write_to_path(folder / "key.pem")
    (folder / "cert.pem").write_bytes(b"".join(one.bytes() for one in leaf.cert_chain_pems))


def export_over_grpc(served, authority):
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(served.grpc, grpc.ssl_channel_credentials(authority.read_bytes()), options) as channel:
        export = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        metadata = [("authorization", served.bearer("agent")["Authorization"])]
        export(traces_request(guarded_run()).SerializeToString(), metadata=metadata, timeout=60)


def test_everything_speaks_tls_to_those_who_trust_its_authority_and_a_renewal_needs_no_restart(tmp_path, monkeypatch):
    issue(tmp_path)
    authority = tmp_path / "ca.pem"
    with supervisor(tmp_path, "--tls-cert", "cert.pem", "--tls-key", "key.pem", authority=authority) as served:
        monkeypatch.setenv("REKNIT_URL", served.url)
        assert "set SSL_CERT_FILE" in reknit("status").stderr
        with pytest.raises(Unreachable, match="certificate is refused"):
            Connection(served.url).post("/v1/traces", b"", "application/x-protobuf")
        assert "its https:// address" in reknit("status", "--url", served.url.replace("https", "http")).stderr
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "typo"))
        assert "SSL_CERT_FILE cannot be used" in reknit("status").stderr
        guard = Connection(served.url)
        with pytest.raises(Unreachable, match="SSL_CERT_FILE cannot be used"):
            guard.post("/v1/traces", b"", "application/x-protobuf")

        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
        subprocess.run([sys.executable, "-c", AGENT], check=True, env=os.environ, timeout=120)
        assert "over-tls" in reknit("runs", "--json").stdout
        export_over_grpc(served, authority)
        cookie = served.http.post("/sign-in", data={"token": served.tokens["viewer"]}).headers["set-cookie"]
        assert "; Secure" in cookie

        def reload():
            return served.http.post("/api/v1/reload", headers=served.bearer("operator"))

        (tmp_path / "other").mkdir()
        issue(tmp_path / "other")
        (tmp_path / "other/key.pem").replace(tmp_path / "key.pem")
        assert "the key is not the first certificate's" in reload().json()["detail"]
        assert reknit("status").exit_code == 0

        (tmp_path / "other/cert.pem").replace(tmp_path / "cert.pem")
        assert reload().json()["certificate"]
        assert "certificate is refused" in reknit("status").stderr
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "other/ca.pem"))
        assert reknit("status").exit_code == 0
        export_over_grpc(served, tmp_path / "other/ca.pem")
        with pytest.raises(httpx2.TransportError):
            served.http.get(served.url.replace("https", "http") + "/healthz")


def test_forks_get_a_plain_port_on_loopback_that_still_needs_a_token(tmp_path):
    issue(tmp_path)
    options = ServeOptions(certificate=Certificate(tmp_path / "cert.pem", tmp_path / "key.pem"))

    async def visit(services, listener):
        ready = asyncio.Event()
        server = Server(services, listener, 0, lambda _: ready.set(), options)
        serving = asyncio.create_task(server.serve([listener]))
        await ready.wait()
        url = await server._app.state.process.plain_url(listener.getsockname())
        async with httpx2.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=120) as http:
            statuses = [(await http.get(path)).status_code for path in ("/healthz", "/metrics")]
        server.should_exit = True
        await serving
        return url.rpartition(":")[0], statuses

    with (
        open_services(Config(), f"sqlite:///{tmp_path}/reknit.db", load_tokens()) as services,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        assert asyncio.run(visit(services, listener)) == ("http://127.0.0.1", [200, 401])


def test_files_that_cannot_serve_are_explained(tmp_path):
    issue(tmp_path)
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    locked = serialization.load_pem_private_key(key.read_bytes(), None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"pass")
    )
    (tmp_path / "locked").write_bytes(locked)
    (tmp_path / "cut").write_bytes(cert.read_bytes()[:200])
    (tmp_path / "both").write_bytes(cert.read_bytes() + key.read_bytes())
    Certificate(tmp_path / "both", tmp_path / "both")
    for chain, its_key, words in [
        (tmp_path / "typo", key, "--tls-cert: cannot read"),
        (key, cert, "--tls-key: .* holds no private key"),
        (cert, tmp_path / "locked", "has a passphrase"),
        (tmp_path / "cut", key, "not valid PEM"),
    ]:
        with pytest.raises(TlsError, match=words):
            Certificate(chain, its_key)
