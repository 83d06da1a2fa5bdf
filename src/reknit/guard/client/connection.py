"""The guard's connection to the supervisor: the only place that the agent token is sent from."""

import logging
from contextlib import suppress
from urllib.parse import urlsplit

import httpx2

from reknit.common.background import Unreachable, not_from_a_worker
from reknit.protocol.roles import token_variable
from reknit.protocol.tokens import find_token
from reknit.protocol.transport import Untrusted, certificate_trouble, http_client

_log = logging.getLogger("reknit")

# They log every request, and the guard makes several a second.
for _name in ("httpx2", "httpcore2.connection", "httpcore2.http11", "httpcore2.proxy"):
    logging.getLogger(_name).addFilter(not_from_a_worker)


class Connection:
    """An HTTP client for one supervisor, which logs each cause of failure once."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._said: set[str] = set()
        self._http: httpx2.Client | None = None
        with suppress(Untrusted):  # no reason to stop the agent; each request tries again, and says why it fails
            self._client()

    def post(self, path: str, content: bytes, content_type: str, *, timeout: float = 10.0) -> bytes | None:
        """The reply, or None if this request will never be taken. Raises Unreachable if it may be later."""
        token = find_token("agent", self.url)  # each time: the supervisor's first start writes it, and it may rotate
        if token is None:
            raise self._unreachable(f"there is no agent token; start `reknit serve`, or set {token_variable('agent')}")
        headers = {"Authorization": f"Bearer {token}", "Content-Type": content_type}
        try:
            response = self._client().post(self.url + path, content=content, headers=headers, timeout=timeout)
        except Untrusted as error:
            raise self._unreachable(str(error)) from error
        except (httpx2.HTTPError, UnicodeError) as error:
            raise self._unreachable(certificate_trouble(error) or "it does not answer") from error
        if response.is_success:
            return response.content
        if response.status_code in (401, 403):
            raise self._unreachable(f"it refuses the token; check {token_variable('agent')}")
        problem = self._unreachable(f"it answers with status {response.status_code}")
        if response.status_code in (400, 413, 415, 422):
            return None
        raise problem

    def _client(self) -> httpx2.Client:
        self._http = self._http or http_client(self.url, 10.0)
        return self._http

    def _unreachable(self, why: str) -> Unreachable:
        if why not in self._said:
            self._said.add(why)
            where = urlsplit(self.url).netloc.rpartition("@")[2]
            _log.warning("Reknit cannot report to %s: %s. Limits set in code still hold.", where, why)
        return Unreachable(why)
