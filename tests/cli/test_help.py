import pytest
from typer.testing import CliRunner

from reknit.cli import app


@pytest.mark.parametrize("words", [(), ("approvals",), ("approvals", "approve"), ("rewind",)])
def test_a_flag_shows_no_type(words):
    text = CliRunner().invoke(app, [*words, "--help"]).output
    assert "Show this message" in text and "<bool>" not in text and "BOOLEAN" not in text
