"""The process of `reknit gateway`: it serves until a signal, reloads on SIGHUP, and drains."""

import asyncio
import gc
import logging
import signal
import socket
import ssl
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from reknit.gateway.proxy import Proxy
from reknit.gateway.server import allow_files, run_loop, serving

_log = logging.getLogger("reknit.gateway")


@dataclass(frozen=True, slots=True, kw_only=True)
class ProcessOptions:
    """How the process starts and stops."""

    tls: ssl.SSLContext | None
    drain: float  # seconds after SIGTERM in which it serves on, as not ready
    grace: float  # and then, for calls under way
    on_ready: Callable[[], None]
    reload: Callable[[], None]


def serve(proxy: Proxy, listener: socket.socket, options: ProcessOptions) -> None:
    """Serve until SIGTERM or SIGINT. A second signal ends the calls that are under way."""
    allow_files(proxy.options.max_connections)
    run_loop(_serve(proxy, listener, options))


async def _serve(proxy: Proxy, listener: socket.socket, options: ProcessOptions) -> None:
    loop = asyncio.get_running_loop()
    signals = asyncio.Queue[int]()

    def stop(number: int) -> None:
        proxy.is_hurried = proxy.is_draining
        signals.put_nowait(number)

    if sys.platform != "win32":
        loop.add_signal_handler(signal.SIGHUP, options.reload)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop, number)
    async with serving(proxy, listener, options.tls, options.grace):
        gc.freeze()  # what is loaded by now lasts, and walking it would hold up calls
        options.on_ready()
        first = await signals.get()
        proxy.is_draining = True
        _log.info("Stopping, with %d requests under way", proxy.metrics.open_requests)
        with suppress(TimeoutError):
            await asyncio.wait_for(signals.get(), options.drain if first == signal.SIGTERM else 0)
