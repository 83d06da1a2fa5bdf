"""Every fenced block is checked: here, or in test_pages.py if it is a program or a command."""

import json
import re

import pytest
import yaml

from reknit.config.load import parse_config
from reknit.protocol.roles import DEFAULT_PORT
from testkit import reference
from tests.docs import manual
from tests.docs.reader import NOT_RUN, check_without_running, is_run

OUTPUT = "text"
FRAGMENT = "py"  # a signature, or an example from a docstring
LINES = [line for block in manual.blocks(*manual.SHELL) for line in block.commands()]


def test_every_block_is_of_a_kind_that_is_run_or_is_marked_as_output():
    known = ("python", "yaml", "json", *manual.SHELL, OUTPUT)
    assert {block.page for block in manual.blocks(FRAGMENT)} == {"docs/reference.md"}
    known += (FRAGMENT,)
    assert [str(block) for block in manual.blocks() if block.language not in known] == []
    hidden = re.compile(r"^(\$|reknit|import|pip) ", re.MULTILINE)
    assert [str(block) for block in manual.blocks(OUTPUT) if hidden.search(block.text)] == []
    assert [str(block) for block in manual.blocks(*manual.SHELL) if not block.commands()] == []


def test_the_reference_is_what_the_docstrings_say():
    for page, text in reference.pages().items():
        assert page.read_text() == text, "run `make reference`"


@pytest.mark.parametrize("block", manual.blocks("yaml"), ids=str)
def test_yaml_is_loaded_by_its_reader(block):
    if jobs := yaml.safe_load(block.text).get("scrape_configs"):  # Prometheus's, which CI does not have
        assert jobs[0]["static_configs"] == [{"targets": [f"127.0.0.1:{DEFAULT_PORT}"]}]
    else:
        assert parse_config(block.text) != parse_config("")


@pytest.mark.parametrize("block", manual.blocks("json"), ids=str)
def test_an_mcp_clients_json_names_a_command_that_exists(block):
    (server,) = json.loads(block.text)["mcpServers"].values()
    assert server["command"] == "reknit"
    manual.parse(" ".join(["reknit", *server["args"]]))


@pytest.mark.parametrize("line", [line for line in LINES if not is_run(line)])
def test_a_line_that_cannot_run_here_is_checked_as_far_as_it_can_be(line):
    check_without_running(line)


@pytest.mark.parametrize("start", NOT_RUN)
def test_each_reason_for_not_running_still_holds(start):
    assert any(line.startswith(start) for line in LINES)
    for file, test in re.findall(r"(\S+)::(\w+)", NOT_RUN[start]):
        assert f"def {test}(" in (manual.ROOT / file).read_text()
