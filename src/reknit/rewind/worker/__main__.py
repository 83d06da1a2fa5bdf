"""`python -m reknit.rewind.worker`: the other end of `isolation`. It lives only while its input is open."""

import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Final

_GRACE: Final = 10  # seconds, for sending telemetry
_YOUNG: Final = 100_000  # new objects between collections: a long thread is many, and all of them live


def _read(lines: Iterable[bytes], requests: SimpleQueue[bytes], busy: threading.Event) -> None:
    for line in lines:
        requests.put(line)
    requests.put(b"")
    if not busy.is_set():
        time.sleep(_GRACE)
    os.killpg(os.getpid(), signal.SIGKILL)  # whoever asked has gone, and with them the time limit


def main() -> None:
    """Answer each line of standard input with one of standard output."""
    # The graph's code gets neither pipe: it may print, or ask for input.
    lines = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests = SimpleQueue[bytes]()
    busy = threading.Event()
    threading.Thread(target=_read, args=(lines, requests, busy), daemon=True).start()
    # Importing LangGraph is most of the wait for a timeline, and the collector finds nothing in it to free.
    gc.disable()
    from reknit.rewind.worker.handlers import RequestHandler

    gc.freeze()
    gc.set_threshold(_YOUNG)
    gc.enable()
    with ExitStack() as stack:
        handler = RequestHandler(requests.get(), stack)
        for request in iter(requests.get, b""):
            busy.set()
            reply = handler.handle(request)
            busy.clear()
            replies.write(reply + b"\n")
            replies.flush()
    sys.stderr.flush()
    os._exit(0)  # the graph may have left threads behind


if __name__ == "__main__":
    main()
