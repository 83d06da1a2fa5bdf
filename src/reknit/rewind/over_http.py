"""A supervisor's telemetry, through its API."""

from contextlib import closing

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
        try:
            with self._connect() as api:
                return api.runs(limit=limit)
        except ApiError as error:
            raise EvidenceError(str(error)) from None

    def run(self, run_id: str) -> RunDetail | None:
        """A run by its id or its trace's, or None."""
        try:
            with self._connect() as api:
                return api.run(run_id)
        except ApiError as error:
            if error.status == 404:
                return None
            raise EvidenceError(str(error)) from None

    def _connect(self) -> closing[Api]:
        return closing(Api(self._url, self._token, timeout=10))
