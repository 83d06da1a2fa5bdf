"""The manual's table of stacks, and the check of a row against what its stack really does."""

import re
from pathlib import Path

from reknit.integrations import auto
from reknit.protocol import names
from tests.frameworks.scripted import INPUT, call

PAGE = Path(__file__).parents[2] / "docs/frameworks/README.md"


def rows():
    """Each row's cells by their heading, under the first patch that it names."""
    section = PAGE.read_text().split("## What holds on each stack")[1].split("\n## ")[0]
    head, _, *body = [[cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"^\|.*", section, re.M)]
    found = [dict(zip(head, cells, strict=True)) for cells in body]
    return {patches_in(row)[0]: row for row in found}


def patches_in(row):
    return re.findall(r"`(.+?)`", row["Patch"])


def assert_row_is_true(patch, run, supervisor, model):
    """`run` asks the model with the stack, which is to call the tool `search` if it can."""
    row = rows()[patch]
    model.script([call("search", query="returns")])
    run()
    counted = [span[names.INPUT_TOKENS] for span in supervisor.flushed("model")]
    assert counted == [INPUT] * len(model.requests) != []
    opens_run = bool(supervisor.spans("run"))
    assert row["Counts model calls"] == ("By its client" if opens_run else "Yes")
    assert row["Opens a run"] == ("Yes" if opens_run else "No")
    assert row["Guards tools"] == ("Yes" if supervisor.spans("tool") else "No")
    versions = next(target.tested for target in auto.patches()[patch].targets if target.tested)
    assert row["Tested with"] == ", ".join(versions)
