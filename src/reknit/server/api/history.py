"""Past telemetry as one stream, for `reknit suggest` and `reknit backtest`."""

from collections.abc import Iterator, Sequence
from typing import Final

import msgspec
from fastapi import APIRouter, HTTPException
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from reknit.config.failures import Failure
from reknit.config.model import Config
from reknit.evidence.protocol import Evidence, EvidenceError
from reknit.evidence.signoz.filters import Unaskable
from reknit.measures.definitions import Measure
from reknit.replies import HistoryPage
from reknit.server.auth import VIEWER
from reknit.server.services import Running

router = APIRouter(prefix="/api/v1", tags=["Reports"], dependencies=[VIEWER])

_LINES: Final = "application/x-ndjson"


class HistoryRequest(BaseModel):
    """Which telemetry is wanted."""

    seconds: float = Field(gt=0, allow_inf_nan=False)  # back from now
    modes: list[Failure] = []  # of the caller's own, as in reknit.yaml, whose records are wanted too


@router.post("/history", response_class=StreamingResponse, responses={200: {"content": {_LINES: {}}}})
def read_history(services: Running, wanted: HistoryRequest) -> StreamingResponse:
    """Spans and logs in no set order, a page to a line, with times in seconds since the epoch.

    The last line has `end` or `error`. A stream without one was cut short.
    """
    try:
        measures = Config(failures={f"mode {index}": mode for index, mode in enumerate(wanted.modes)}).all_measures()
    except ValueError:
        raise HTTPException(422, "A mode is not as reknit.yaml would have it.") from None
    since = services.supervisor.clock() - wanted.seconds
    return StreamingResponse(_lines(services.evidence, since, measures), media_type=_LINES)


def _lines(evidence: Evidence, since: float, measures: Sequence[Measure]) -> Iterator[bytes]:
    try:
        for batch in evidence.history(since, measures):
            yield _line(HistoryPage(spans=batch.spans, logs=batch.logs))
    except (EvidenceError, Unaskable) as error:
        yield _line(HistoryPage(error=str(error)))
    else:
        yield _line(HistoryPage(end=True))


def _line(page: HistoryPage) -> bytes:
    return msgspec.json.encode(page) + b"\n"
