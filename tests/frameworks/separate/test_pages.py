"""The programs on these frameworks' pages really run."""

from contextlib import ExitStack

import pytest

from reknit.protocol import names
from tests.docs import manual
from tests.docs.reader import Reader
from tests.frameworks.scripted import call, results
from tests.frameworks.separate.drivers import DRIVERS
from tests.frameworks.separate.tools import search
from tests.frameworks.stacks import assert_row_is_true


@pytest.mark.parametrize("page", manual.SEPARATE_PAGES)
def test_the_page_can_be_followed(page, supervisor, model, switch_off, tmp_path, monkeypatch, capsys):
    model.script([call("lookup_order", order_id="A17")])
    with ExitStack() as stack:
        reader = Reader(page, tmp_path, monkeypatch, stack)
        count = len(reader.programs)
        for _ in range(count):
            reader.python()
            assert capsys.readouterr().out.rstrip().endswith("Done.")
            assert "Order A17 ships tomorrow." in results(model.requests[-1])[0]
    assert (count > 0, list(reader.lines)) == (True, [])
    assert [(run.name, run[names.RUN_TOOL_CALLS]) for run in supervisor.flushed("run")] == [("clerk", 1)] * count


@pytest.mark.parametrize("patch", DRIVERS)
def test_the_table_of_stacks_is_true(guarded, model, patch):
    assert_row_is_true(patch, DRIVERS[patch](search).run, guarded, model)
