"""The guard's line to the supervisor: the only place that the agent token is sent from."""

import logging
from urllib.parse import urlsplit

import httpx2

from reknit.client.tokens import find_token, is_loopback
from reknit.core.roles import token_variable
from reknit.core.workers import Unreachable, not_from_a_worker

_log = logging.getLogger("reknit")

for _name in ("httpx2", "httpcore2.connection", "httpcore2.http11", "httpcore2.proxy"):
    logging.getLogger(_name).addFilter(
        not_from_a_worker
    )  # they log every request, and the guard makes several a second


class Connection:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._said: set[str] = set()
        # A proxy from the environment must not see the token of a supervisor on this machine.
        self._http = httpx2.Client(trust_env=not is_loopback(url))

    def post(self, path: str, content: bytes, content_type: str, *, timeout: float = 10.0) -> bytes | None:
        """The reply, or None if this request will never be taken. Raises Unreachable if it may be later."""
        token = find_token("agent", self.url)  # each time: the supervisor's first start writes it
        if token is None:
            raise self._unreachable(f"there is no agent token; start `reknit serve`, or set {token_variable('agent')}")
        headers = {"Authorization": f"Bearer {token}", "Content-Type": content_type}
        try:
            response = self._http.post(self.url + path, content=content, headers=headers, timeout=timeout)
        except (httpx2.HTTPError, UnicodeError) as error:
            raise self._unreachable("it does not answer") from error
        if response.is_success:
            return response.content
        if response.status_code in (401, 403):
            raise self._unreachable(f"it refuses the token; check {token_variable('agent')}")
        problem = self._unreachable(f"it answers with status {response.status_code}")
        if response.status_code in (400, 413, 415, 422):
            return None
        raise problem

    def _unreachable(self, why: str) -> Unreachable:
        if why not in self._said:
            self._said.add(why)
            where = urlsplit(self.url).netloc.rpartition("@")[2]
            _log.warning("Reknit cannot report to %s: %s. Limits set in code still hold.", where, why)
        return Unreachable(why)
