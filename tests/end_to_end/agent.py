"""An agent with one tool, which fails half the time while a file called `broken` exists. It prints what served it."""

import contextlib
import random
import time
from pathlib import Path

import reknit


def from_cache():
    print("fallback", flush=True)
    return ["a cached document"]


@reknit.tool(read_only=True, fallback=from_cache)
def search():
    print("tool", flush=True)
    if Path("broken").exists() and random.random() < 0.5:
        raise ConnectionError("the search service is down")
    return ["a document"]


if __name__ == "__main__":
    reknit.init(service="support")
    while True:
        with contextlib.suppress(ConnectionError), reknit.run("answer"):
            search()
        time.sleep(0.02)
