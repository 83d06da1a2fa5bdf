"""A supervisor's telemetry, through its API."""

from contextlib import closing
from datetime import datetime
from typing import Any
from urllib.parse import quote

import msgspec

from reknit.client.api import Api, ApiError
from reknit.evidence.protocol import EvidenceError, RunDetail
from reknit.protocol.records import RunSummary


class OverHttp:
    """A running supervisor's telemetry, which gives a `Rewind` each step's cost and lets it take run and trace ids.

    Args:
        url: The supervisor's address. By default, the one that the `reknit` command uses.
        token: A token that may read runs. By default, the one that the command uses.

    Example:
        rewind = Rewind(graph, telemetry=OverHttp())
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._url = url
        self._token = token

    def runs(self, *, limit: int) -> list[RunSummary]:
        """The latest runs, newest first."""
        return msgspec.convert([_timed(run, "started_at") for run in self._get("", limit=limit)], list[RunSummary])

    def run(self, run_id: str) -> RunDetail | None:
        """A run by its id or its trace's, or None."""
        if (found := self._get("/" + quote(run_id, safe="", errors="replace").replace(".", "%2E"))) is None:
            return None
        spans = [_timed({**span, "events": (), "received": None}, "start") for span in found["spans"]]
        return msgspec.convert({"run": _timed(found["run"], "started_at"), "spans": spans, "logs": ()}, RunDetail)

    def _get(self, path: str, **params: int) -> Any:
        try:
            with closing(Api(self._url, self._token, timeout=10)) as api:
                return api.get(f"/api/v1/runs{path}", **params)
        except ApiError as error:
            if error.status == 404 and path:
                return None
            raise EvidenceError(str(error)) from None


def _timed(record: dict[str, Any], key: str) -> dict[str, Any]:
    return {**record, key: datetime.fromisoformat(record[key]).timestamp()}
