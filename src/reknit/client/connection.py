"""Requests to a supervisor: its address, its tokens, and errors that say what to do."""

import getpass
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

import httpx2
import msgspec

from reknit.protocol.roles import DEFAULT_PORT, Role, file_variable, token_variable
from reknit.protocol.tokens import USER_HEADER, find_token
from reknit.protocol.transport import Untrusted, certificate_trouble, http_client


class ApiError(Exception):
    """A request to the supervisor failed. The message says what to do, and `status` is HTTP's, if it answered."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ApiConnection:
    """A connection that sends JSON to a supervisor, and reads JSON back.

    Without a token, it reads with the viewer's (or else the operator's) and acts with the operator's.
    """

    def __init__(self, url: str | None = None, token: str | None = None, *, timeout: float = 30.0) -> None:
        url = url or os.environ.get("REKNIT_URL") or f"http://127.0.0.1:{DEFAULT_PORT}"
        self.url = url.strip().rstrip("/")
        self._token = token
        try:
            self._client = http_client(self.url, timeout)
        except Untrusted as error:
            raise ApiError(f"{error}.") from None

    def get(self, path: str, **params: str | float | bool | None) -> Any:
        """A GET, without the parameters that are None."""
        given = {name: value for name, value in params.items() if value is not None}
        return self._send("GET", path, ("viewer", "operator"), params=given)

    def post(self, path: str, body: object = None) -> Any:
        """A POST that acts, so it takes the operator's token."""
        content = msgspec.json.encode({} if body is None else body)
        return self._send("POST", path, ("operator",), content=content)

    def query(self, path: str, body: object, *, timeout: float = 30.0) -> Any:
        """A POST that only reads, so a viewer may send it."""
        return self._send("POST", path, ("viewer", "operator"), content=msgspec.json.encode(body), timeout=timeout)

    def query_lines(self, path: str, body: object, *, timeout: float) -> Iterator[bytes]:
        """A POST that only reads, and whose reply is read a line at a time."""
        roles: tuple[Role, ...] = ("viewer", "operator")
        with self._response("POST", path, roles, content=msgspec.json.encode(body), timeout=timeout) as response:
            if not response.is_success:
                response.read()
                self._read(response, roles[0])
            # Not iter_lines, which also ends a line at characters that JSON's strings may hold.
            unended = bytearray()
            for chunk in response.iter_bytes():
                *ends, rest = chunk.split(b"\n")
                for end in ends:
                    yield bytes(unended + end)
                    unended.clear()
                unended += rest

    def close(self) -> None:
        """Close the connection."""
        self._client.close()

    def _send(self, method: str, path: str, roles: tuple[Role, ...], **request: Any) -> Any:
        with self._response(method, path, roles, **request) as response:
            response.read()
        return self._read(response, roles[0])

    @contextmanager
    def _response(self, method: str, path: str, roles: tuple[Role, ...], **request: Any) -> Iterator[httpx2.Response]:
        if not self.url.startswith(("http://", "https://")):
            raise ApiError(f"{self.url!r} is not an address; write it as http://HOST:{DEFAULT_PORT}.")
        token = self._token or self._find(roles)
        headers = {"Content-Type": "application/json"}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        with suppress(KeyError, OSError):  # a container's user may have no name
            headers[USER_HEADER] = quote(getpass.getuser(), errors="replace")
        try:
            with self._client.stream(method, self.url + path, headers=headers, **request) as response:
                yield response
        except (httpx2.LocalProtocolError, UnicodeError):  # their messages would show the token
            raise ApiError("The token holds a character that no header can carry.") from None
        except (httpx2.RequestError, httpx2.InvalidURL) as error:
            if trouble := certificate_trouble(error):
                raise ApiError(f"Cannot reach {self.url}: {trouble}.") from None
            advice = "Start one with `reknit serve`, or set REKNIT_URL to its address."
            if isinstance(error, httpx2.RemoteProtocolError | httpx2.ReadError) and self.url.startswith("http://"):
                advice = "If it was started with --tls-cert, set REKNIT_URL to its https:// address."
            raise ApiError(f"No supervisor answers at {self.url} ({error}). {advice}") from None

    def _find(self, roles: tuple[Role, ...]) -> str | None:
        # Any variable comes before any file, which may be left from another supervisor.
        named = {role for role in roles if os.environ.get(token_variable(role)) or os.environ.get(file_variable(role))}
        roles = tuple(sorted(roles, key=lambda role: role not in named))
        return next(filter(None, (find_token(role, self.url) for role in roles)), None)

    def _read(self, response: httpx2.Response, role: Role) -> Any:
        status = response.status_code
        try:
            document = response.json() if status != 204 else None
        except ValueError:
            raise ApiError(f"{self.url} answered {status}, not with JSON. Is it a Reknit supervisor?", status) from None
        if response.is_success:
            return document
        detail = document.get("detail", document) if isinstance(document, dict) else document
        if isinstance(detail, list):
            detail = "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in detail)
        if status in (401, 403):
            detail = f"{detail} Set {token_variable(role)} to the {role} token of the supervisor at {self.url}."
        raise ApiError(str(detail), status)
