"""Each patch can be switched off, and the guard says what is lost."""

import threading

import openai
import pytest

import reknit
from reknit import integrations
from reknit.integrations import auto
from tests.frameworks.drivers import DRIVERS
from tests.frameworks.scripted import call

pytestmark = pytest.mark.usefixtures("switch_off")  # which switches them on again


def search(query: str) -> str:
    """Search the manual."""
    return "Nothing."


@pytest.mark.parametrize(
    ("driver", "off"),
    [("langchain", ["langchain", "langgraph"]), ("agents-sdk", ["openai-agents"]), ("pydantic-ai", ["pydantic-ai"])],
)
def test_a_framework_whose_patch_is_off_is_left_alone_and_reported(supervisor, model, driver, off):
    reknit.init(service="support", disable_patches=off)
    model.script([call("search", query="returns")])
    assert DRIVERS[driver](search).run() == "Done."
    assert len(supervisor.flushed()) == len(supervisor.spans("model")) == 2
    told = {warning.partition(", so ")[0] for pull in supervisor.pulls for warning in pull.warnings}
    assert told == {f"the {name} patch is off" for name in off}


def test_a_later_init_switches_a_client_off_and_on(supervisor, model, caplog):
    for off in ([], ["openai"], []):
        reknit.init(service="support", disable_patches=off)
        openai.OpenAI().chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Hi"}])
    assert (len(model.requests), len(supervisor.flushed("model"))) == (3, 2)
    assert "calls that openai makes are not guarded, and their cost is unknown" in caplog.text


def test_without_the_threads_patch_a_thread_leaves_its_run(supervisor):
    reknit.init(service="support", disable_patches=["threads"])
    with reknit.run("clerk") as run:
        thread = threading.Thread(target=reknit.tool(search), args=["returns"])
        thread.start()
        thread.join()
    assert [span["reknit.run.id"] == run.id for span in supervisor.flushed("tool")] == [False]


def test_a_library_is_untouched_until_its_patch_is_switched_on(supervisor, python, monkeypatch):
    monkeypatch.setenv("REKNIT_DISABLE_PATCHES", "groq")
    done = python("""
        import os, reknit
        reknit.init()
        from groq._base_client import SyncAPIClient
        print(hasattr(SyncAPIClient.request, "__wrapped__"))
        del os.environ["REKNIT_DISABLE_PATCHES"]
        reknit.init()
        print(hasattr(SyncAPIClient.request, "__wrapped__"))
    """)
    assert done.stdout.split() == ["False", "True"]
    assert done.stderr.count("the groq patch is off") == 1


def test_the_option_and_the_variable_add_up(supervisor, monkeypatch):
    monkeypatch.setenv("REKNIT_DISABLE_PATCHES", " LangGraph, pydantic_ai,")
    reknit.init(service="support", disable_patches="groq")
    assert sorted(integrations.switched_off()) == ["groq", "langgraph", "pydantic-ai"]


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (["langraph"], ValueError, "disable_patches: there is no patch 'langraph'; did you mean 'langgraph'?"),
        (["x"], ValueError, "there are .*openai, anthropic, groq, .*langchain"),
        (True, TypeError, "takes a list of names"),
        ({"groq": False}, TypeError, "takes a list of names"),
    ],
)
def test_a_mistake_in_the_option_is_named(supervisor, given, error, message):
    with pytest.raises(error, match=message):
        reknit.init(service="support", disable_patches=given)


def test_a_mistake_in_the_variable_is_named(supervisor, monkeypatch):
    monkeypatch.setenv("REKNIT_DISABLE_PATCHES", "thread")
    with pytest.raises(ValueError, match="REKNIT_DISABLE_PATCHES: there is no patch 'thread'; did you mean 'threads'"):
        reknit.init(service="support")


def test_the_manual_lists_every_patch(request):
    page = (request.config.rootpath / "docs/frameworks/README.md").read_text()
    table = [line.split("|")[1] for line in page.splitlines() if line.startswith("| `")]
    assert [name for name in auto.patches() if f"`{name}`" not in "".join(table)] == []
