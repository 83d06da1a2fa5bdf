"""LlamaIndex's query and chat engines, which make several model calls for one answer with no workflow around them."""

from functools import partial, wraps
from types import ModuleType
from typing import Any

from reknit.guard.late_results import keep_in_run
from reknit.integrations.agent_methods import invoked, invoked_async, new_invocation
from reknit.integrations.llama_index import PATCH
from reknit.integrations.overrides import Method, wrap_overrides
from reknit.integrations.steps import Invocation


def patch(module: ModuleType) -> None:
    """Patch the module of `BaseQueryEngine` or that of `BaseChatEngine`."""
    if module.__name__.endswith("query_engine"):
        wrap_overrides(module.BaseQueryEngine, query=_query, aquery=_query_async)
    else:
        chat = partial(invoked, PATCH, _engine)
        wrap_overrides(module.BaseChatEngine, chat=chat, achat=partial(invoked_async, PATCH, _engine))


def _query(original: Method) -> Method:
    @wraps(original)
    def query(*args: Any, **kwargs: Any) -> Any:
        return _keeping_stream(original(*args, **kwargs))

    return invoked(PATCH, _engine, query)


def _query_async(original: Method) -> Method:
    @wraps(original)
    async def query(*args: Any, **kwargs: Any) -> Any:
        return _keeping_stream(await original(*args, **kwargs))

    return invoked_async(PATCH, _engine, query)


def _keeping_stream(response: Any) -> Any:
    """A streamed answer's model call is made only as it is read, after the query has returned."""
    if PATCH.active() and getattr(response, "response_gen", None) is not None:
        response.response_gen = keep_in_run(response.response_gen)
    return response


def _engine(engine: Any, /, *args: Any, **kwargs: Any) -> Invocation:
    return new_invocation(Invocation, type(engine).__name__)
