"""One request's way to a provider, and its response's way back."""

import ssl
from dataclasses import dataclass
from typing import Final
from urllib.parse import urljoin

import aiohttp
import httpx2
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from reknit.gateway import encodings
from reknit.gateway.errors import Refusal
from reknit.gateway.headers import Outgoing, for_client
from reknit.gateway.providers import Upstream
from reknit.gateway.routes import Route, leaves_base

UPSTREAM_ERRORS: Final = (aiohttp.ClientError, TimeoutError)
CONNECT_SECONDS: Final = 10.0
LARGEST_RESPONSE: Final = 256 * 2**20  # of one that is read whole
LONGEST_HEADER: Final = 2**16  # bytes, in either direction
_READ_AHEAD: Final = 32 * 2**10  # bytes of a response, for a client that reads slowly
_SHORTEST_KEY: Final = 10


def provider_client() -> aiohttp.ClientSession:
    """An HTTP client that adds nothing to a request, keeps nothing from one to the next, and follows no redirect.

    It has no timeout for an answer: a client that stops waiting cancels its call.
    """
    trusted: ssl.SSLContext = httpx2.create_ssl_context()
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=trusted),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        read_bufsize=_READ_AHEAD,
        max_field_size=LONGEST_HEADER,
    )


@dataclass(slots=True)
class Forwarding:
    """A client's request, which has been read whole and may go on."""

    client: aiohttp.ClientSession
    request: web.BaseRequest
    base: str  # the path at which the client finds the provider
    route: Route
    outgoing: Outgoing
    content: bytes
    response: web.StreamResponse | None = None  # once its headers have gone to the client

    async def send(self, provider: Upstream, path: str, outgoing: Outgoing, content: bytes) -> aiohttp.ClientResponse:
        """Send a request, and give the response once its headers have come. Raises one of UPSTREAM_ERRORS."""
        query = f"?{outgoing.query}" if outgoing.query else ""
        return await self.client.request(
            self.request.method,
            URL(f"{provider.origin}{path}{query}", encoded=True),
            data=content or None,
            headers=outgoing.headers,
            allow_redirects=False,
            proxy=provider.proxy,
        )

    async def pass_through(self) -> web.StreamResponse:
        """Forward the request as it is, and its response as that comes."""
        provider = self.route.provider
        try:
            async with await self.send(provider, self.route.path, self.outgoing, self.content) as reply:
                if reply.status >= 300:
                    return self.error_response(provider, reply, await read_whole(reply))
                response = await self.begin_response(reply, for_client(reply.headers))
                async for chunk in reply.content.iter_any():
                    await response.write(chunk)
                return response
        except UPSTREAM_ERRORS as error:
            if self.response is None:
                raise unreachable(provider, error) from None
            return self.break_off()

    async def begin_response(self, reply: aiohttp.ClientResponse, headers: CIMultiDict[str]) -> web.StreamResponse:
        """Send the client the head of a response whose body is to follow."""
        self.response = web.StreamResponse(status=reply.status, reason=reply.reason, headers=headers)
        await self.response.prepare(self.request)
        return self.response

    def break_off(self) -> web.StreamResponse:
        """Hang up on the client as the provider did, so that a part of a response cannot pass for the whole."""
        assert self.response is not None
        if self.request.transport is not None:
            self.request.transport.close()
        return self.response

    def whole_response(self, reply: aiohttp.ClientResponse, content: bytes, changed: bytes | None) -> web.Response:
        """The provider's response: its `content` as it came, unless there is a `changed` one, which is not encoded."""
        headers = for_client(reply.headers)
        if changed is not None:
            headers.popall("Content-Encoding", None)
            headers.popall("Content-Length", None)
            content = changed
        return web.Response(status=reply.status, reason=reply.reason, headers=headers, body=content)

    def error_response(self, provider: Upstream, reply: aiohttp.ClientResponse, content: bytes) -> web.Response:
        """The response for a status of 300 or more. Raises Refusal if it would lead the client elsewhere."""
        plain = readable(reply, content)
        masked = without_key(plain, provider.key)
        response = self.whole_response(reply, content, None if masked == plain else masked)
        if reply.status < 400 and "Location" in reply.headers:
            response.headers["Location"] = self._own_address(urljoin(str(reply.url), reply.headers["Location"]))
        return response

    def _own_address(self, target: str) -> str:
        """A client would follow a redirect with its token, so it may only lead back to the gateway."""
        provider = self.route.provider
        rest = target.removeprefix(provider.url)
        if rest == target or not rest.startswith("/") or leaves_base(rest.partition("?")[0]):
            raise Refusal(502, "redirect", f"the provider {provider.name} redirects to another address; mend its url")
        return self.base + rest


class StreamedBody:
    """The body of a response, read as it comes and with its encoding undone."""

    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        self.reply = reply
        self._undo = encodings.decompressor(reply.headers.get("Content-Encoding"))

    def headers(self) -> CIMultiDict[str]:
        """The response's headers for the client, which may be sent more or fewer bytes."""
        headers = for_client(self.reply.headers)
        headers.popall("Content-Length", None)
        if self._undo is not None:
            del headers["Content-Encoding"]
        return headers

    async def read(self) -> bytes:
        """The next bytes, or none at the end. Raises one of UPSTREAM_ERRORS, or zlib.error."""
        while chunk := await self.reply.content.readany():
            if plain := self._undo.decompress(chunk, LARGEST_RESPONSE) if self._undo else chunk:
                return plain
        return b""


def without_key(content: bytes, key: str | None) -> bytes:
    """An error's body without a key, which some providers quote when they refuse it."""
    return content.replace(key.encode(errors="replace"), b"***") if key and len(key) >= _SHORTEST_KEY else content


async def read_whole(reply: aiohttp.ClientResponse) -> bytes:
    """A response's body. Raises one of UPSTREAM_ERRORS."""
    chunks = []
    size = 0
    while chunk := await reply.content.readany():
        chunks.append(chunk)
        size += len(chunk)
        if size > LARGEST_RESPONSE:
            raise aiohttp.ClientPayloadError("the response is too large")
    return b"".join(chunks)


def readable(reply: aiohttp.ClientResponse, content: bytes) -> bytes:
    """A whole body with its encoding undone."""
    return encodings.decoded(content, reply.headers.get("Content-Encoding"), LARGEST_RESPONSE)


def unreachable(provider: Upstream, error: BaseException, note: str | None = None) -> Refusal:
    """The refusal for a provider that gave no response. An error's own words may quote an address with a key."""
    more = f"; {note}" if note else ""
    if isinstance(error, TimeoutError):
        return Refusal(504, "provider_timeout", f"the provider {provider.name} accepts no connection{more}")
    why = f"the provider {provider.name} did not answer ({type(error).__name__}){more}"
    return Refusal(502, "provider_unreachable", why)
