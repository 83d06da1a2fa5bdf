"""A result's sign is read from what the tool returned, before a framework makes a message of it."""

import reknit
from reknit.protocol import signs
from tests.frameworks.scripted import call
from tests.guard.fakes import lease


def test_results_and_fallbacks_have_signs(supervisor, framework, model):
    def search(query: str) -> object:
        """Search."""
        return {"none": [], "down": {"error": "quota"}}[query]

    def save(note: str) -> None:
        """Save."""

    def lookup(key: str) -> str:
        """Look up."""
        return "found"

    reknit.init(service="support", tools={"lookup": {"fallback": lambda key: []}})
    supervisor.grant(lease("break_circuit", target_kind="tool", target="lookup"))
    turns = [
        call("search", query="none"),
        call("search", query="down"),
        call("save", note="a"),
        call("lookup", key="a"),
    ]
    model.script(*([turn] for turn in turns))
    assert framework(search, save, lookup).run("stream") == "Done."
    found = [span[signs.RESULT] for span in supervisor.flushed("tool")]
    assert found == [signs.EMPTY, signs.ERROR, signs.OK, signs.EMPTY]
    [run] = supervisor.spans("run")
    outcome = (run[signs.RUN_UNSERVED], run[signs.RUN_EMPTY_TOOLS], run[signs.RUN_ANSWER])
    assert outcome == (signs.ERROR_RESULT, "lookup", signs.OK)
