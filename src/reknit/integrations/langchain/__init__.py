"""LangChain: its tools, and the middleware of `create_agent`."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

PATCH: Final = Patch(
    "langchain",
    (
        PatchTarget("langchain_core.tools.base", "langchain.tool_patches", "langchain-core", ("1",)),
        PatchTarget("langchain.agents.middleware.model_retry", "langchain.retry_patches", "langchain", ("1",)),
        PatchTarget("langchain.agents.middleware.tool_retry", "langchain.retry_patches", "langchain", ("1",)),
        PatchTarget("langchain.agents.middleware.model_fallback", "langchain.retry_patches", "langchain", ("1",)),
    ),
    when_off="LangChain's tool calls are not guarded, and count in no budget, except under GuardMiddleware",
)
PATCHES: Final = (PATCH,)
