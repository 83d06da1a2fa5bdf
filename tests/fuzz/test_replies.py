"""Spoilt replies from a provider, a supervisor and SigNoz, and spoilt journals."""

import json
import sqlite3
from contextlib import closing, suppress
from functools import partial
from itertools import count
from math import isfinite
from types import SimpleNamespace

import anthropic
import httpx2
import msgspec
import openai
import pytest
from hypothesis import note

import reknit
from reknit.evidence.protocol import EvidenceError
from reknit.evidence.signoz.arrivals import Arrivals
from reknit.evidence.signoz.health import check_access
from reknit.evidence.signoz.selection import MeasuredRecords
from reknit.guard import state
from reknit.guard.client.poller import pull_leases
from reknit.guard.plans import entries
from reknit.measures.modes import BUILT_IN
from reknit.protocol import names
from reknit.protocol.leases import Pull
from reknit.protocol.records import Log, RunSummary, Scope, Span
from reknit.protocol.roles import home
from testkit.signoz.sources import simulated
from testkit.telemetry import guarded_run
from tests.fuzz.mutations import fuzz, spoilt
from tests.guard.fakes import completion
from tests.plans.conftest import spans  # noqa: F401
from tests.plans.travel import Travel, plan

ASKED = [{"role": "user", "content": "Hi"}]
CHAT = completion(prompt_tokens_details={"cached_tokens": 10})
RESPONSE = {"model": "gpt-4o", "error": None, "output": [{"type": "message", "content": [{"text": "Hello."}]}]}
RESPONSE["usage"] = {"input_tokens": 90, "output_tokens": 9, "input_tokens_details": {"cached_tokens": 10}}
MESSAGE = {"type": "message", "model": "claude-sonnet-4-5", "content": [{"type": "text", "text": "Hello."}]}
MESSAGE["usage"] = {"input_tokens": 90, "output_tokens": 1, "cache_read_input_tokens": 5}
MESSAGE["usage"] |= {"cache_creation_input_tokens": 5, "server_tool_use": {"web_search_requests": 1}}
# A whole response, and the events of a stream.
REPLIES = {
    "chat": (CHAT, [{"model": "gpt-4o", "choices": [{"delta": {"content": "Hello."}}]}, CHAT]),
    "responses": (
        RESPONSE,
        [
            {"type": "response.output_text.delta", "delta": "Hello."},
            {"type": "response.completed", "response": RESPONSE},
        ],
    ),
    "messages": (
        MESSAGE,
        [
            {"type": "message_start", "message": MESSAGE},
            {"type": "content_block_delta", "delta": {"text": "Hello."}},
            {"type": "message_delta", "usage": {"output_tokens": 9}},
        ],
    ),
}


class Provider:
    """Real clients, whose transport gives back `pieces`."""

    def __init__(self):
        self.pieces, self.kind, self.requests = [json.dumps(CHAT).encode()], "application/json", []
        http = httpx2.Client(transport=httpx2.MockTransport(self._answer))
        options = {"base_url": "http://127.0.0.1:9", "api_key": "none", "max_retries": 0, "http_client": http}
        gpt, claude = openai.OpenAI(**options), anthropic.Anthropic(**options)
        self._calls = {
            "chat": partial(gpt.chat.completions.with_raw_response.create, model="gpt-4o", messages=ASKED),
            "responses": partial(gpt.responses.with_raw_response.create, model="gpt-4o", input="Hi"),
            "messages": partial(claude.messages.with_raw_response.create, model="claude", messages=ASKED, max_tokens=9),
        }

    def _answer(self, request):
        self.requests.append(json.loads(request.content))
        return httpx2.Response(200, headers={"Content-Type": self.kind}, content=iter(self.pieces))

    def call(self, format="chat", **options):
        return self._calls[format](**options).http_response.read()


@pytest.fixture
def emitted(spans):  # noqa: F811
    return spans


@pytest.mark.parametrize("format", REPLIES)
def test_a_spoilt_response_reaches_the_caller_unchanged_and_is_billed_sanely(emitted, format):
    provider = Provider()

    @fuzz(60)
    def check(rng):
        whole, events = REPLIES[format]
        if stream := rng.random() < 0.5:
            odd = rng.choice(events)
            lines = (spoilt(rng, one) if one is odd else json.dumps(one).encode() for one in events)
            content, provider.kind = b"".join(b"data: %b\n\n" % line for line in lines), "text/event-stream"
        else:
            content, provider.kind = spoilt(rng, whole), "application/json"
        note(f"{stream=}")
        cut = rng.randint(0, len(content))
        provider.pieces = [content[:cut], content[cut:]]
        emitted.clear()
        with reknit.run("answer"):
            assert provider.call(format, stream=stream) == content
        call, run = emitted
        assert (call.attributes[names.KIND], run.attributes[names.RUN_MODEL_CALLS]) == (names.MODEL_CALL, 1)
        # A count that was negative, or no number, would switch a budget off.
        for key in (names.RUN_INPUT_TOKENS, names.RUN_OUTPUT_TOKENS, names.RUN_COST):
            assert 0 <= run.attributes.get(key, 0) < 2**63, key

    check()


def test_a_spoilt_grant_never_fails_the_agents_run(emitted):
    provider, search = Provider(), reknit.tool(read_only=True, fallback=lambda: "cached")(lambda: "live")
    cures = {
        "break_circuit": {},
        "trim_context": {"max_tokens": 1000},
        "set_knob": {"values": {"top_k": 3}},
        "switch_model": {"models": {"gpt-4o": "gpt-4o-mini"}},
        "limit_runs": {"max_steps": 50, "max_usd": 5.0},
        "roll_back_prompt": {"prompts": {"system": "v1"}},
    }

    @fuzz(150)
    def check(rng):
        cure = rng.choice(list(cures))
        lease = {"id": "L1", "cure": cure, "params": cures[cure], "holdout": 0, "seconds_left": 60}
        content = spoilt(rng, {"revision": "r", "leases": [lease]})
        note(cure)
        try:
            grant = pull_leases(
                SimpleNamespace(post=lambda *_, **__: content), Pull(agent="", service="", environment="")
            )
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return  # the worker logs it, and pulls again
        state.guard.leases.replace(grant.leases)
        with suppress(reknit.ReknitError), reknit.run("answer", session="s1"):  # a lease may rightly stop a run
            reknit.knob("top_k", 5)
            reknit.prompt("system", {"v1": "Be brief.", "v2": "Be kind."}, current="v2")
            assert search() in ("live", "cached")
            provider.call()

    check()


def test_a_spoilt_journal_stops_the_run_with_its_reason_or_is_taken_up(emitted):
    keys = count()

    def book(travel, key):
        with reknit.run("trip", plan=plan(reknit.Step("hold")), key=key):
            travel.hold("seat")
            reknit.checkpoint("held", {"seat": 1})
            travel.book(320)

    @fuzz(25)
    def check(rng):
        travel, key = Travel(), str(next(keys))
        book(travel, key)
        with closing(sqlite3.connect(home() / "journals/journals.db")) as db, db:
            latest = "SELECT journal FROM entries ORDER BY rowid DESC LIMIT 1"
            rows = db.execute(f"SELECT rowid, entry FROM entries WHERE journal = ({latest})").fetchall()
            row, entry = rng.choice(rows)
            note(entry[:30])
            db.execute("UPDATE entries SET entry = ? WHERE rowid = ?", (entry := spoilt(rng, json.loads(entry)), row))
        try:
            book(travel, key)
        except reknit.PlanViolation:
            return
        entries.decode(entry)  # it went on, so the entry must still be one

    check()


class Replay(httpx2.BaseTransport):
    """Remembers the stand-in's replies, and spoils one of them."""

    def __init__(self, real):
        self.real, self.replies, self.rng, self.countdown = real, {}, None, -1

    def handle_request(self, request):
        if (key := (request.url.path, request.content)) not in self.replies:
            self.replies[key] = json.loads(self.real.handle_request(request).read())
        self.countdown -= 1
        reply = self.replies[key]
        return httpx2.Response(200, content=spoilt(self.rng, reply) if self.countdown == -1 else json.dumps(reply))


def assert_sound(found):
    """What the supervisor goes on to count with, and the API to print."""
    for record in found if isinstance(found, list | tuple) else ():
        if isinstance(record, Span | Log | RunSummary):
            msgspec.json.decode(msgspec.json.encode(record), type=type(record))
            assert isfinite(getattr(record, "duration", 0))


def test_a_spoilt_reply_from_signoz_is_an_answer_or_an_evidence_error():
    with simulated() as source:
        now, evidence = source.now() + 60, source.evidence
        run = guarded_run(start=now - 30, tool_fails=True, stamp={names.REQUEST_MODEL: "gpt-4o"})
        source.send(run, [Log(service="shop", time=now - 30, trace_id=run[0].trace_id)], metrics_of="shop")
        source.wait(60)
        replay = source.client._http._transport = Replay(source.transport)
        window = {"start": now - 60, "end": now, "step": 5, "where": None}
        questions = {
            "series": lambda: evidence.series(BUILT_IN[0], Scope("shop"), "search", **window),
            "runs": lambda: evidence.runs(limit=1),
            "run": lambda: (found := evidence.run(run[0].run_id)) and (found.run, *found.spans, *found.logs),
            "spend": lambda: evidence.spend("model"),
            "signals": lambda: setattr(evidence, "_signals", (0, [])) or evidence.signals(),
            "begun": lambda: evidence.runs_begun(now - 60, now),
            "access": lambda: check_access(source.client, ""),
            "feed": lambda: [
                one
                for some in Arrivals(source.client, MeasuredRecords(BUILT_IN), now - 60, 5).poll(now)
                for one in some
            ],
        }
        asks = {}
        for name, ask in questions.items():
            before = source.client.requests
            assert ask(), name
            asks[name] = source.client.requests - before

        @fuzz(250)
        def check(rng):
            note(name := rng.choice(list(questions)))
            replay.rng, replay.countdown = rng, rng.randrange(asks[name])
            with suppress(EvidenceError):
                assert_sound(questions[name]())

        check()
        source.server.requests.clear()  # questions that followed from a spoilt reply need not be valid
