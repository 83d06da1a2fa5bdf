"""SigNoz's HTTP API. Whatever is not a whole, trustworthy answer is an EvidenceError."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil, floor
from typing import Any, Final

import httpx2
import msgspec

from reknit.evidence.protocol import EvidenceError
from reknit.evidence.signoz.queries import Json
from reknit.protocol.tokens import is_loopback

TIMEOUT: Final = 15.0
PAGE: Final = 10_000  # the most rows that SigNoz gives at once

# Until some record has had a key, SigNoz says so and reads the data directly, so the answer is still whole.
_HARMLESS_WARNINGS: Final = (
    "Key `trace_id` is ambiguous",  # the one key that is ever bare, and only as a hint
    "not found in metadata; querying the underlying data directly",
    "has never been received",
    "no data found for the metric",
)
_HINTS: Final = {
    401: " Check the API key.",
    403: " The key's role does not allow this: reading needs signoz-viewer, rules and dashboards signoz-editor, "
    "and channels signoz-admin.",
    404: " Check the address, and that SigNoz is v0.135 or later.",
}


class SigNozError(EvidenceError):
    """A request to SigNoz that failed, with the HTTP status if it answered."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, slots=True)
class Line:
    """One aggregation of one group, over time."""

    aggregation: int
    labels: dict[str, str]
    values: dict[int, float]  # by the step's start, in seconds


class Client:
    """A client of one SigNoz's HTTP API."""

    def __init__(self, url: str, key: str, timeout: float = TIMEOUT) -> None:
        self.url = url
        self._key = key
        self._timeout = timeout
        self.requests = 0
        self.rows_read = 0  # raw ones
        # Redirects are not followed, so the key goes to this address alone.
        self._http = httpx2.Client(
            base_url=url, headers={"SIGNOZ-API-KEY": key}, timeout=timeout, trust_env=not is_loopback(url)
        )

    def close(self) -> None:
        """Close the connections."""
        self._http.close()

    def call(self, method: str, path: str, body: Json | None = None, **params: Any) -> Any:
        """Send a request, and give the reply's `data`."""
        self.requests += 1
        try:
            reply = self._http.request(method, path, json=body, params=params)
        except httpx2.TimeoutException:
            raise self._error(f"did not answer within {self._timeout:g} s.") from None
        except (httpx2.HTTPError, UnicodeError) as error:
            raise self._error(f"cannot be reached: {error}.") from None
        status = reply.status_code
        if status == 204:
            return None
        try:
            document = msgspec.json.decode(reply.content, type=Json)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise self._error(f"answered {status}, and not in JSON. Check the address.", status) from None
        if not reply.is_success or document.get("status") == "error":
            raise self._error(f"answered {status}: {_reason(document)}.{_HINTS.get(status, '')}", status)
        return document.get("data", document)

    def scalars(self, start: float, end: float, *queries: Json) -> list[list[list[Any]]]:
        """For each query its rows: the groups' values, and then the aggregations'."""
        with self.reading():
            found = [result["data"] or [] for result in self._ask("scalar", start, end, queries)]
            return msgspec.convert(found, list[list[list[str | int | float | bool | None]]])

    def lines(self, start: float, end: float, *queries: Json) -> list[list[Line]]:
        """For each query its time series."""
        with self.reading():
            return [
                [
                    Line(
                        int(aggregation["index"]),
                        {label["key"]["name"]: label["value"] for label in series.get("labels") or ()},
                        {point["timestamp"] // 1000: float(point["value"]) for point in series["values"] or ()},
                    )
                    for aggregation in result["aggregations"] or ()
                    for series in aggregation["series"] or ()
                ]
                for result in self._ask("time_series", start, end, queries)
            ]

    def rows(self, start: float, end: float, *queries: Json) -> Iterator[Json]:
        """All rows of ordered queries. SigNoz's cursor would skip those that share a millisecond, so by offset."""
        offset = 0
        while queries:
            paged = [{**one, "spec": {**one["spec"], "limit": PAGE, "offset": offset}} for one in queries]
            with self.reading():
                pages = [[row["data"] for row in one["rows"] or ()] for one in self._ask("raw", start, end, paged)]
            self.rows_read += sum(map(len, pages))
            for page in pages:
                yield from page
            queries = tuple(one for one, page in zip(queries, pages, strict=True) if len(page) == PAGE)
            offset += PAGE

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn any error in reading a reply into a SigNozError.

        SigNoz changes weekly, and a reply of a new shape must not pass for an empty one.
        """
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, msgspec.ValidationError) as error:
            raise self._error(f"gave a reply that Reknit cannot read ({error!r}); check its version.") from None

    def _ask(self, kind: str, start: float, end: float, queries: Sequence[Json]) -> list[Json]:
        body = {
            "schemaVersion": "v1",
            "start": max(10**12, floor(round(start * 1000, 3))),  # SigNoz guesses the unit from the number of digits
            "end": max(10**12 + 1, ceil(round(end * 1000, 3))),
            "requestType": kind,
            "noCache": True,
            "compositeQuery": {"queries": list(queries)},
        }
        data = self.call("POST", "/api/v5/query_range", body)
        if warning := data.get("warning"):
            for one in warning.get("warnings") or [warning]:
                if not any(words in one["message"] for words in _HARMLESS_WARNINGS):
                    raise self._error(f"warns that its answer may be wrong: {one['message']}")
        results = {result["queryName"]: result for result in data["data"]["results"]}
        return [results[one["spec"]["name"]] for one in queries]

    def _error(self, text: str, status: int | None = None) -> SigNozError:
        return SigNozError(f"SigNoz at {self.url} {text}".replace(self._key, "<the API key>")[:1000], status)


def _reason(document: Json) -> str:
    error = document.get("error")
    if not isinstance(error, dict):
        return str(error or "no reason given")
    details = [str(one.get("message")) for one in error.get("errors") or () if isinstance(one, dict)]
    return " ".join([str(error.get("message")), *details]).rstrip(".")
