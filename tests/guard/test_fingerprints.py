"""A prompt has one fingerprint for each version, in every process."""

from datetime import date
from random import Random

import pytest

from reknit.formats.chat import CHAT
from reknit.guard.signs.prompts import Fingerprints, PromptParts, fingerprint_secret, snapshot
from reknit.guard.signs.templates import Caller
from reknit.protocol import signs

RULES = "You answer for Acme. Be brief, and cite your sources.\nRefund up to $50."
NAMES = [first + last for first in ("Al", "Bo", "Cy", "Di", "Ev", "Flo") for last in ("na", "ra", "bert", "line", "x")]
DOCUMENTS = [f"Page {n} is about topic {n}. It has {n} parts, of kind {n}." for n in range(12)]
PROMPTS = {
    "fixed": lambda rules, random: rules,
    "time": lambda rules, random: f"Today is Monday, May {random.randint(1, 2)}, 2026. {rules}",
    "name": lambda rules, random: f"You are helping {random.choice(NAMES)} today. {rules}",
    "documents": lambda rules, random: rules + "\n" + "\n".join(random.sample(DOCUMENTS, 3)),
    "sometimes": lambda rules, random: rules + "\n" + "\n".join(random.sample(DOCUMENTS, random.randint(0, 1))),
}


class Process:
    def __init__(self, seed=0, secret="key"):
        self.fingerprints = Fingerprints(secret)
        self.random = Random(seed)
        self.runs = 0

    def call(self, system, session=None, **body):
        caller = Caller("clerk", session or str(self.runs), str(self.runs))
        parts = PromptParts(CHAT, {"messages": [{"role": "system", "content": system}], **body})
        return self.fingerprints.of(parts, caller)

    def run(self, *prompts, session=None):
        self.runs += 1
        return tuple(self.call(prompt, session).get(signs.SYSTEM_FINGERPRINT) for prompt in prompts)

    def versions(self, prompt, rules=RULES, runs=100):
        return [self.run(prompt(rules, self.random))[0] for _ in range(runs)]


@pytest.mark.parametrize("prompt", PROMPTS.values(), ids=PROMPTS)
def test_what_is_put_into_a_prompt_makes_no_new_version(prompt):
    found = [Process(seed).versions(prompt) for seed in range(5)]
    assert len({version for versions in found for version in versions} - {None}) == 1
    assert all(None not in versions[20:] for versions in found)


@pytest.mark.parametrize("prompt", PROMPTS.values(), ids=PROMPTS)
@pytest.mark.parametrize("edited", [RULES.replace("50", "500"), RULES + " Never apologise.", RULES[:-18]])
def test_an_edit_is_a_new_version_with_or_without_a_restart(prompt, edited):
    process = Process()
    before = process.versions(prompt)[-1]
    [after] = set(process.versions(prompt, edited)[30:])
    assert before != after == Process(1).versions(prompt, edited)[-1]
    assert process.versions(prompt)[-1] == before


def test_one_clause_with_a_name_in_it_is_one_version():
    assert len(set(Process().versions(lambda _, random: f"Help {random.choice(NAMES)} to shop")[20:]) - {None}) == 1


@pytest.mark.parametrize(
    "today",
    [
        lambda day: f"Today is {day:%b}. {day.day}, {day.year}",
        lambda day: f"Today is {day:%A}".lower(),
        lambda day: f"The date is {day:%Y%m%d}",
        lambda day: f"The date is {day:%d.%m.%y}",
        lambda day: f"Heute ist {['Montag', 'Mittwoch'][day.day % 2]}, der {day.day}. Januar {day.year}",
        lambda day: f"Hoy es {['lunes', 'martes'][day.day % 2]}, {day.day} de enero de {day.year}",
        lambda day: f"今天是{day.year}年{day.month}月{day.day}日",
    ],
)
def test_a_new_day_is_no_new_version(today):
    process = Process()
    prompts = [f"{RULES}\n{today(day)}." for day in (date(2027, 1, 30), date(2027, 1, 31), date(2027, 2, 1))]
    assert len({process.run(prompt) for prompt in prompts for _ in range(20)} - {(None,)}) == 1


def test_an_edit_beside_a_number_that_is_no_year_is_a_new_version():
    first, second = (Process().call(f"{RULES} Write 2000 words {how}.") for how in ("at most", "at least"))
    assert first != second


@pytest.mark.parametrize("opening", ["", "It is Monday. "])
def test_one_users_many_runs_in_a_row_are_no_new_version(opening):
    process = Process()
    users = [*NAMES[:12], *["Ann"] * 30, *["Bob Smith"] * 30, "Cy"]
    assert len({process.run(f"{opening}{RULES} You talk to {user} now.") for user in users} - {(None,)}) == 1


def test_fixed_prompts_that_share_their_opening_stay_apart():
    process = Process()
    found = [process.run(f"{RULES} Plan the work.", f"{RULES} Write it up.") for _ in range(20)]
    assert len({*found[-1], *found[-2]} - {None}) == 2


def test_one_long_conversation_does_not_make_its_users_name_a_version():
    process = Process()
    assert {process.run(f"The user is Ann. {RULES}", session="ann") for _ in range(30)} == {(None,)}


def test_a_fixed_prompts_provisional_fingerprint_is_final():
    assert Process().call(RULES)[signs.PROVISIONAL_FINGERPRINT] == Process().versions(PROMPTS["fixed"])[-1]


def test_tools_and_settings_have_their_own():
    one, two = ({"type": "function", "function": {"name": name}} for name in "ab")
    first = Process().call(RULES, tools=[one, two], temperature=0, user="ann")
    assert first == Process().call(RULES, tools=[two, one], temperature=0, user="bob", stream=True)
    for change, key in (({"tools": [one]}, signs.TOOLS_FINGERPRINT), ({"temperature": 1}, signs.SETTINGS_FINGERPRINT)):
        other = Process().call(RULES, **{"tools": [one, two], "temperature": 0, **change})
        assert [name for name in first if first[name] != other[name]] == [key]


def test_another_key_gives_other_fingerprints_and_says_so(monkeypatch):
    monkeypatch.setenv("REKNIT_AGENT_TOKEN", "first")
    secrets = [fingerprint_secret("shop", "")]
    monkeypatch.setenv("REKNIT_FINGERPRINT_KEY", "lasting")
    secrets.append(fingerprint_secret("shop", ""))
    one, other = (Process(secret=secret).call(RULES)[signs.PROVISIONAL_FINGERPRINT].split("-") for secret in secrets)
    assert set(one).isdisjoint(other)


def test_a_snapshot_outlasts_the_callers_next_message():
    body = {"messages": ["question"]}
    kept = snapshot(body)
    body["messages"].append("answer")
    assert kept == {"messages": ["question"]}
