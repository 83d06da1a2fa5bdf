"""A real gateway on loopback, in a thread of this process, with two simulated providers behind it."""

import asyncio
import threading
from contextlib import AsyncExitStack, contextmanager

import httpx2

from reknit.config.model import Config
from reknit.gateway.headers import Credentials
from reknit.gateway.proxy import Proxy, ProxyOptions
from reknit.gateway.server import listen, serving
from reknit.protocol import names
from testkit.gateway.provider import SimulatedProvider
from testkit.helpers import eventually

TOKEN = "rk_agent_0123456789abcdefghijklmnopqrstuv"
KEYS = {"MAIN_KEY": "sk-main-0123456789", "SPARE_KEY": "sk-spare-0123456789"}  # the caller sets these variables


class EventLoopThread:
    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def wait(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    def call(self, function):
        async def called():
            return function()

        return self.wait(called())

    def close(self):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class ServedGateway:
    """Its providers are `main` and `spare`, whose keys it holds, and `own`: the first, with the client's key."""

    def __init__(self, loop):
        self.loop = loop
        self.spans = []
        self.now = 0.0
        self.leases = ()

    async def start(self, stack, settings, options):
        self.provider = SimulatedProvider()
        self.spare = SimulatedProvider()
        for provider in (self.provider, self.spare):
            await provider.start()
            stack.push_async_callback(provider.close)
        providers = {
            "main": {"url": f"{self.provider.url}/v1", "key_env": "MAIN_KEY"},
            "own": {"url": self.provider.url},
            "spare": {"url": f"{self.spare.url}/v1", "key_env": "SPARE_KEY"},
        }
        config = Config.model_validate({"providers": providers, "gateway": settings})
        credentials = Credentials(TOKEN.__eq__, lambda: [TOKEN])
        self.proxy = Proxy(config, credentials, ProxyOptions(**{"connect": self._connect, **options}))
        listener = listen("127.0.0.1", 0)
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        await stack.enter_async_context(serving(self.proxy, listener))
        headers = {"Authorization": f"Bearer {TOKEN}"}
        self.http = stack.enter_context(
            httpx2.Client(base_url=self.url, headers=headers, trust_env=False, verify=False)
        )

    def _connect(self, guard, service, environment):
        guard.emit = self.spans.append
        guard.clock = lambda: self.now
        guard.leases.replace(self.leases)

    @property
    def guard(self):
        return self.proxy.services.ready["support"].guard

    def settle(self, seconds=0.0):
        """Wait until no request is under way, and then let time pass."""
        eventually(lambda: not self.proxy.metrics.open_requests)
        self.now += seconds
        self.loop.call(self.proxy.services.close_due)

    def ended(self, kind):
        self.settle()
        return [span for span in self.spans if span.attributes.get(names.KIND) == kind]


@contextmanager
def served_gateway(settings=None, **options):
    loop = EventLoopThread()
    stack = AsyncExitStack()
    gateway = ServedGateway(loop)
    try:
        loop.wait(gateway.start(stack, settings or {}, options))
        yield gateway
    finally:
        loop.wait(stack.aclose())
        loop.close()
