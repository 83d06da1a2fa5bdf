import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["guard.md", "limits.md"])
def test_the_examples_run(supervisor, provider, python, monkeypatch, page):
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    assert python("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))).stderr == ""
    assert [run.failed for run in supervisor.spans("run")] == [False]
