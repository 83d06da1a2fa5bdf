"""Keep a response that was made inside a run in that run: its body is produced after the handler has returned."""

from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

from reknit.guard.late_results import stream_in_run
from reknit.guard.runs import open_frame
from reknit.integrations.handoffs import Handoff, handoff
from reknit.integrations.streaming import PATCH


def patch(module: ModuleType) -> None:
    """Patch the class of one web framework's streamed response, or of Starlette's background task."""
    name, keep = {
        "starlette.responses": ("StreamingResponse", _keep_starlette_body),
        "starlette.background": ("BackgroundTask", _keep_background_task),
        "sse_starlette.sse": ("EventSourceResponse", _keep_starlette_body),
        "werkzeug.wrappers.response": ("Response", _keep_werkzeug_body),
        "django.http.response": ("StreamingHttpResponse", _keep_django_body),
    }[module.__name__]
    kind = getattr(module, name)
    kind.__init__ = _followed_by(kind.__init__, keep)


def _followed_by(original: Callable[..., None], keep: Callable[[Any], None]) -> Callable[..., None]:
    @wraps(original)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        frame = open_frame()
        if frame is not None and PATCH.active():
            try:
                keep(self)
            except Exception as error:
                frame.run.guard.fault(f"keeping a {type(self).__name__} in its run", error)

    return initialise


def _keep_starlette_body(response: Any) -> None:
    response.body_iterator = stream_in_run(response.body_iterator)


def _keep_werkzeug_body(response: Any) -> None:
    body = response.response
    if response.is_sequence or response.direct_passthrough:  # nothing is left to compute, or it is a file
        return
    if hasattr(body, "close"):
        response.call_on_close(body.close)
    response.response = stream_in_run(body)


def _keep_django_body(response: Any) -> None:
    if getattr(response, "file_to_stream", None) is None:
        response.streaming_content = stream_in_run(response.streaming_content)


def _keep_background_task(task: Any) -> None:
    origin = handoff()
    if origin is not None:
        task.func = partial(_await_from, origin, task.func) if task.is_async else partial(origin.call, task.func)


async def _await_from(origin: Handoff, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with origin.entered():
        return await function(*args, **kwargs)
