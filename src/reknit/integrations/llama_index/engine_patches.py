"""LlamaIndex's query and chat engines, which make several model calls for one answer with no workflow around them."""

from functools import partial
from types import ModuleType
from typing import Any

from reknit.integrations.agent_methods import invoked, invoked_async, new_invocation
from reknit.integrations.llama_index import PATCH
from reknit.integrations.overrides import wrap_overrides
from reknit.integrations.steps import Invocation


def patch(module: ModuleType) -> None:
    """Patch the module of `BaseQueryEngine` or that of `BaseChatEngine`."""
    plain = partial(invoked, PATCH, _engine)
    awaited = partial(invoked_async, PATCH, _engine)
    if module.__name__.endswith("query_engine"):
        wrap_overrides(module.BaseQueryEngine, query=plain, aquery=awaited)
    else:
        wrap_overrides(module.BaseChatEngine, chat=plain, achat=awaited)


def _engine(engine: Any, /, *args: Any, **kwargs: Any) -> Invocation:
    return new_invocation(Invocation, type(engine).__name__)
