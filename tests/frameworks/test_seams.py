"""The private parts of each library that the guard relies on. A new release that moves one fails here, by name."""

import inspect
import re
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

from reknit.integrations import auto
from reknit.protocol import names
from tests.frameworks.drivers import DRIVERS
from tests.frameworks.scripted import call, results
from tests.frameworks.separate import drivers as separate

ROOT = Path(__file__).parents[2]
TARGETS = [(patch, target) for patch in auto.patches().values() for target in patch.targets]

# Each that is wrapped, with its leading parameters; then each that is only called.
WRAPPED = {
    "openai._base_client:SyncAPIClient.request": "self cast_to options",
    "openai._base_client:AsyncAPIClient._sleep_for_retry": "self",
    "anthropic._base_client:AsyncAPIClient.request": "self cast_to options",
    "groq._base_client:SyncAPIClient.request": "self cast_to options",
    "opentelemetry.sdk.trace:Span.start": "self",
    "langchain_core.tools.base:BaseTool.run": "self tool_input",
    "langchain_core.tools.base:BaseTool.arun": "self tool_input",
    "langchain_core.tools.base:_format_output": "content artifact tool_call_id name status",
    "langchain.agents.middleware.model_retry:should_retry_exception": "exc",
    "langchain.agents.middleware.tool_retry:should_retry_exception": "exc",
    "langchain.agents.middleware.model_fallback:should_fallback_on": "exc",
    "langgraph.pregel.main:Pregel.stream": "self input config",
    "langgraph.pregel.main:Pregel.astream": "self input config",
    "langgraph.pregel._runner:run_with_retry": "task",
    "langgraph.pregel._runner:arun_with_retry": "task",
    "langgraph.pregel._retry:_should_retry_on": "retry_policy exc",
    "langgraph.pregel._loop:PregelLoop._first": "self",
    "langgraph.pregel._loop:PregelLoop._suppress_interrupt": "self exc_type",
    "agents.run:AgentRunner.run": "self starting_agent",
    "agents.run:start_streaming": "starting_input streamed_result starting_agent",
    "agents.run:run_single_turn": "bindings",
    "agents.run_internal.run_loop:run_single_turn_streamed": "streamed_result bindings",
    "agents.run_internal.tool_execution:_invoke_function_tool_with_metadata": "function_tool context arguments",
    "agents.tool:maybe_invoke_function_tool_failure_error_function": "function_tool context error",
    "agents.mcp.util:MCPUtil._extract_custom_data": "server context tool_name tool_display_name arguments result",
    "pydantic_ai.agent:_PreparedAgentRun.open": "self",
    "pydantic_ai.tool_manager:ToolManager._raw_execute": "self validated usage wrap_validation_errors",
}
CALLED = {
    "langchain_core.tools.base:BaseTool._filter_injected_args": "self tool_input",
    "langchain_core.tools.base:BaseTool._to_args_and_kwargs": "self tool_input tool_call_id",
    "langchain_core.tools.base:_get_runnable_config_param": "func",
    "agents.tool:_FunctionToolInvocationResult": "output is_sdk_generated_error",
    "agents.tool:_FailureHandlingFunctionToolInvoker.prepare_arguments": "self input tool_name",
    "pydantic_ai.tool_manager:ToolManager._wrap_error_as_failed": "name call error",
}


@pytest.mark.parametrize("seam", WRAPPED | CALLED)
def test_a_seam_is_as_the_guard_expects(guarded, seam):
    found, expected = resolve_name(seam), (WRAPPED | CALLED)[seam].split()
    assert list(inspect.signature(found).parameters)[: len(expected)] == expected
    if seam in WRAPPED:
        # Rewind, once it has been used in this process, wraps some of them again.
        ours = inspect.unwrap(found, stop=lambda layer: not layer.__globals__["__name__"].startswith("reknit.rewind"))
        assert ours.__globals__["__name__"].startswith("reknit.integrations")


def test_the_installed_versions_are_the_tested_ones(guarded):
    for patch, target in TARGETS:
        if patch.name not in (*separate.DRIVERS, "litellm"):  # those are checked in their own environment
            import_module(target.module)
    assert auto._problems == []


@pytest.mark.parametrize(
    ("module", "gone", "other"),
    [
        ("langchain_core.tools.base", "langchain_core.tools.base._format_output", "BaseTool"),
        ("langgraph.pregel.main", "langgraph.pregel._loop.PregelLoop._first", "Pregel"),
        ("agents.run", "agents.tool._FunctionToolInvocationResult", "AgentRunner"),
        ("pydantic_ai.agent", "pydantic_ai.tool_manager.ToolManager._raw_execute", "_PreparedAgentRun"),
    ],
)
def test_a_seam_that_has_gone_is_reported_and_nothing_is_half_hooked(guarded, monkeypatch, module, gone, other):
    ((patch, target),) = [(patch, one) for patch, one in TARGETS if one.module == module and one.distribution]
    before = dict(vars(kind := resolve_name(f"{module}:{other}")))
    monkeypatch.setattr(auto, "_problems", [])
    monkeypatch.delattr(gone)
    auto._apply(patch, target, import_module(module))
    guarded.flushed()
    (warning,) = guarded.pulls[-1].warnings or next(pull for pull in guarded.pulls if pull.leaving).warnings
    assert re.match(rf"{target.distribution} \d\S+ could not be hooked", warning)
    assert dict(vars(kind)) == before


def test_a_seam_whose_objects_have_changed_is_reported_and_the_tool_still_runs(guarded, model, monkeypatch):
    def search(query: str) -> str:
        """Search the manual."""
        return "Found."

    model.script([call("search", query="returns")])
    for kind in (
        "langchain.tool_patches._BaseToolCall",
        "openai_agents.patches._FunctionToolCall",
        "pydantic_ai.patches._ManagedCall",
    ):
        monkeypatch.setattr(f"reknit.integrations.{kind}.__init__", lambda self, *args: self.moved)
    for driver in DRIVERS.values():
        assert driver(search).run() == "Done."
        assert results(model.requests[-1]) == ["Found."]
    guarded.flushed()
    assert any("AttributeError while reading a tool call" in one for pull in guarded.pulls for one in pull.warnings)


def test_an_applications_own_package_named_agents_is_left_alone(supervisor, python, tmp_path, monkeypatch):
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents" / "__init__.py").touch()
    (tmp_path / "agents" / "run.py").touch()
    monkeypatch.chdir(tmp_path)
    assert python("import reknit; reknit.init(); import agents.run").stderr == ""


def test_forked_workers_run_frameworks_that_were_imported_after_init(supervisor, model, python, monkeypatch):
    monkeypatch.chdir(ROOT)
    model.script([call("search", query="returns")])
    done = python('''
        import multiprocessing, reknit
        reknit.init(service="support")
        import agents, langchain.agents, langchain_openai, pydantic_ai
        from tests.frameworks.drivers import DRIVERS

        def search(query: str) -> str:
            """Search the manual."""
            return "Nothing."

        def work(name):
            return DRIVERS[name](search).run("async")

        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(work, DRIVERS))
            pool.close()
            pool.join()
    ''')
    assert (done.stdout.count("Done."), "Reknit" in done.stderr) == (3, False)
    assert [(run[names.RUN_MODEL_CALLS], run[names.RUN_TOOL_CALLS]) for run in supervisor.spans("run")] == [(2, 1)] * 3
