"""More ways to reach a real supervisor: gRPC, the console, and its memory."""

import re
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse


@contextmanager
def over_grpc(server):
    with grpc.insecure_channel(server.grpc, options=[("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")

        def export(body, role="agent", **options):
            metadata = [("authorization", f"Bearer {server.tokens[role]}")] if role else []
            return ExportTraceServiceResponse.FromString(call(body, metadata=metadata, timeout=120, **options))

        yield export


def refusal(export, *arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        export(*arguments, **options)
    return raised.value


def megabytes(process, *, peak=False):
    """On Linux."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(rf"Vm{'HWM' if peak else 'RSS'}:\s*(\d+)", status)[1]) * 1024 / 1e6


def console(server):
    """Signs in, and gives a function from a page's path to its text."""
    server.http.post("/sign-in", data={"token": server.tokens["viewer"], "name": "ada"})
    return lambda path: server.http.get(path).raise_for_status().text
