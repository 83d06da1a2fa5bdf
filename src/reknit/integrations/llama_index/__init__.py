"""LlamaIndex: its workflows, agents, engines and tools."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

PATCH: Final = Patch(
    "llama-index",
    (
        PatchTarget("llama_index.core.tools.types", "llama_index.tool_patches", "llama-index-core", ("0.14",)),
        PatchTarget("llama_index.core.agent.workflow.multi_agent_workflow", "llama_index.agent_patches"),
        PatchTarget("llama_index.core.base.base_query_engine", "llama_index.engine_patches"),
        PatchTarget("llama_index.core.chat_engine.types", "llama_index.engine_patches"),
        PatchTarget(  # an application may have a package of this name
            "workflows",
            "llama_index.workflow_patches",
            "llama-index-workflows",
            ("2",),
            beside="workflows.handler",
        ),
    ),
    when_off="a workflow is no run, and its tool calls are not guarded, except under reknit.run and @reknit.tool",
)
PATCHES: Final = (PATCH,)
