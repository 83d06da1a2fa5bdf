"""What holds on every client, whole and streamed, with and without `await`. The importer supplies `driver`."""

import pytest

import reknit
from reknit.protocol import names, signs
from tests.guard.fakes import lease
from tests.providers.fakes import INPUT, OUTPUT

LONG = "word " * 2000


def warnings_of(supervisor):
    return next(pull for pull in supervisor.pulls if pull.leaving).warnings


def test_a_call_is_counted_once_and_priced(guarded, driver):
    with reknit.run("ticket", budget=reknit.Budget(usd=0.5)):
        assert driver.ask(["found"]) == "Done."
    [call] = guarded.flushed("model")
    assert (call[names.PROVIDER], call[names.MODEL]) == (driver.provider, driver.model)
    assert (call[names.INPUT_TOKENS], call[names.OUTPUT_TOKENS]) == (INPUT, OUTPUT)
    assert call[names.COST] == pytest.approx(driver.usd)
    assert (call[signs.FINISH], call[signs.ANSWER]) == (signs.STOP, signs.OK)
    assert names.ESTIMATED not in call and signs.SETTINGS_FINGERPRINT in call
    assert not warnings_of(guarded)


def test_a_budget_stops_the_calls(guarded, cloud, driver):
    with pytest.raises(reknit.BudgetExceeded), reknit.run("ticket", budget=reknit.Budget(tokens=2 * (INPUT + OUTPUT))):
        for _ in range(10):
            driver.ask(cap=OUTPUT)
    assert len(cloud.requests) == 2


def test_a_switch_and_a_trim_and_a_note_are_accepted_together(guarded, cloud, driver):
    guarded.grant(
        lease("switch_model", models={driver.model: driver.cheaper}),
        lease("trim_context", id="L2", max_tokens=3000),
    )
    with reknit.run("ticket"):
        reknit.guard.runs.current.get().run.note = "Stop repeating."
        assert driver.ask([LONG] * 4) == "Done."
    assert cloud.models == [driver.cheaper]
    assert "Stop repeating." in str(cloud.requests) and len(str(cloud.requests)) < 13_000
    [call] = guarded.flushed("model")
    assert 0 < call[names.COST] < driver.usd / 2


def test_an_overflow_is_trimmed_and_sent_again(supervisor, cloud, driver):
    reknit.init(service="support", trim_on_overflow=True)
    cloud.window = 30_000
    assert driver.ask([LONG] * 4) == "Done."
    refused, answered = supervisor.flushed("model")
    assert (refused[names.BLAMELESS], refused[names.COST], answered.failed) == ("overflow", 0, False)


def test_an_outage_is_the_models_error_and_reaches_the_caller(guarded, cloud, driver):
    cloud.failures = [503]
    with pytest.raises(Exception, match="Try again later"):
        driver.ask()
    [call] = guarded.flushed("model")
    assert call.failed and names.BLAMELESS not in call and call[names.COST] == 0
