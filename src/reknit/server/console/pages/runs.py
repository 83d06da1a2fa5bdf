"""Runs: the list, and one run's waterfall."""

from math import ceil
from typing import Annotated, Final, Literal

from fastapi import HTTPException, Query, Request, Response

from reknit.evidence.search import folded
from reknit.protocol import graph_names, names, plan_names
from reknit.server.api import reports
from reknit.server.console import waterfall
from reknit.server.console.access import Reader
from reknit.server.console.recent import recent
from reknit.server.console.rendering import page
from reknit.server.console.routing import page_router
from reknit.server.services import Running

router = page_router()

_ROWS_A_PAGE: Final = 400
_LOGS_SHOWN: Final = 200

Text = Annotated[str, Query(max_length=200)]


@router.get("/runs")
def list_runs(
    request: Request,
    services: Running,
    _: Reader,
    q: Text = "",
    service: str = "",
    status: reports.RunStatus | Literal[""] = "",
    before: Annotated[float | None, Query(allow_inf_nan=False)] = None,
) -> Response:
    """The page that lists and searches runs."""
    wanted = q, service or None, status or None, before
    return page(
        request,
        "runs.html",
        found=recent(request, ("runs", wanted), lambda: reports.search_runs(services, *wanted)),
        services=sorted({one.service for one in services.evidence.signals()} | {service} - {""}),
        q=q,
        service=service,
        status=status,
        before=before,
    )


@router.get("/runs/{id}")
def show_run(
    request: Request,
    services: Running,
    _: Reader,
    id: str,
    span: str | None = None,
    q: Text = "",
    only: Literal["", "notable"] = "",
    page_number: Annotated[int | None, Query(alias="page", ge=1)] = None,
) -> Response:
    """The page of one run, with its waterfall."""
    detail = reports.get_run(services, id)
    layout = waterfall.lay_out(detail)
    failure = waterfall.failure_origin(detail, layout.tree)
    span = span or (failure.span_id if failure else None)
    chosen = next((one for one in layout.tree.outline if span in (None, one[1].span_id)), None)
    if span and chosen is None:
        raise HTTPException(404, "This run has no span with that id.")
    text = folded(q.strip())
    listed = [
        (depth, one)
        for depth, one in layout.tree.outline
        if (not text or text in folded(f"{one.name} {one.message} {one.span_id}"))
        and (not only or waterfall.is_notable(one))
    ]
    if page_number is None:
        position = next((index for index, (_, one) in enumerate(listed) if one.span_id == span), 0)
        page_number = 1 + position // _ROWS_A_PAGE
    first = (page_number - 1) * _ROWS_A_PAGE
    own = next((one.attributes for one in detail.spans if one.closes_run), {})
    asked = [one.attributes.get(plan_names.APPROVAL_ID) for one in detail.spans if one.name == plan_names.APPROVAL]
    return page(
        request,
        "run.html",
        run=detail.run,
        layout=layout,
        failure=failure,
        judging=waterfall.judging(detail),
        rows=[layout.row(*one) for one in listed[first : first + _ROWS_A_PAGE]],
        listed=len(listed),
        chosen=chosen and layout.row(*chosen),
        chosen_logs=[log for log in detail.logs if chosen and log.span_id == chosen[1].span_id][:_LOGS_SHOWN],
        logs=detail.logs[:_LOGS_SHOWN],
        log_count=len(detail.logs),
        treated=own.get(names.TREATED),
        holdout=own.get(names.HOLDOUT),
        approval_id=asked[-1] if asked else None,
        fork_of=own.get(names.FORK_OF),
        checkpointed=any(graph_names.THREAD in one.attributes for one in detail.spans),
        q=q,
        only=only,
        page_number=page_number,
        page_count=ceil(len(listed) / _ROWS_A_PAGE),
    )
