"""`python -m reknit.rewind.worker`: the other end of `isolation`. It lives only while its input is open."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Final

import msgspec

from reknit import startup
from reknit.config.graphs import Graph
from reknit.guard import state
from reknit.rewind.engine import Engine
from reknit.rewind.isolation import CALLS, Reply
from reknit.rewind.loading import load
from reknit.rewind.records import RewindError

_GRACE: Final = 10  # seconds, for sending telemetry


def _read(lines: Iterable[bytes], requests: SimpleQueue[bytes], busy: threading.Event) -> None:
    for line in lines:
        requests.put(line)
    requests.put(b"")
    if not busy.is_set():
        time.sleep(_GRACE)
    os.killpg(os.getpid(), signal.SIGKILL)  # whoever asked has gone, and with them the time limit


def _answer(engine: Engine, request: bytes) -> Reply:
    name, _, given = request.decode().partition(" ")
    arguments = msgspec.json.decode(given, type=CALLS[name][0])
    if name in ("fork", "search") and state.guard is state.IDLE:
        startup.init(service=arguments[0].target.service or os.environ.get("OTEL_SERVICE_NAME") or "rewind")
    return Reply(result=msgspec.Raw(msgspec.json.encode(getattr(engine, name)(*arguments))))


def _refusal(error: BaseException) -> Reply:
    message = str(error)
    if not isinstance(error, RewindError):
        message = f"The graph could not be used:\n{''.join(traceback.format_exception(error, limit=-3))}".strip()
    return Reply(
        result=msgspec.Raw(b"null"), error=message.encode(errors="replace").decode(), kind=type(error).__name__
    )


def main() -> None:
    # The graph's code gets neither pipe: it may print, or ask for input.
    lines, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests, busy = SimpleQueue[bytes](), threading.Event()
    threading.Thread(target=_read, args=(lines, requests, busy), daemon=True).start()
    settings, engine = Graph.model_validate(msgspec.json.decode(requests.get())), None
    with ExitStack() as stack:
        for request in iter(requests.get, b""):
            busy.set()
            try:
                engine = engine or load(settings, stack)
                reply = _answer(engine, request)
            except (Exception, SystemExit) as error:
                reply = _refusal(error)
            busy.clear()
            replies.write(msgspec.json.encode(reply) + b"\n")
            replies.flush()
    startup.shutdown()
    sys.stderr.flush()
    os._exit(0)  # the graph may have left threads behind


if __name__ == "__main__":
    main()
