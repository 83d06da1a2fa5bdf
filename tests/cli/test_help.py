import pytest
import typer.main
from typer.testing import CliRunner

from reknit.cli import app


@pytest.mark.parametrize("words", [(), ("approvals",), ("approvals", "approve"), ("rewind",)])
def test_a_flag_shows_no_type(words):
    text = CliRunner().invoke(app, [*words, "--help"]).output
    assert "Show this message" in text and "<bool>" not in text and "BOOLEAN" not in text


def unexplained(name, command):
    yield from (f"{name} {one.name}" for one in command.params if not (one.hidden or one.help))
    for inner_name, inner in getattr(command, "commands", {}).items():
        yield from unexplained(f"{name} {inner_name}", inner)


def test_every_argument_and_option_has_help():
    assert list(unexplained("reknit", typer.main.get_command(app))) == []
