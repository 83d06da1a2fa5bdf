"""An on-call engineer's jobs, in Chromium, against supervisors in this process with made-up telemetry.

The model behind the chat is scripted, and SigNoz is the stand-in.
"""

import re
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command
from playwright.sync_api import expect
from typer.testing import CliRunner

import reknit
from reknit.cli import app
from reknit.config.model import Config
from reknit.protocol import names, plan_names
from reknit.protocol.roles import token_variable
from reknit.rewind.jobs import Job, Jobs
from reknit.store.approvals import ApprovalStore
from reknit.store.incidents import Judgement, Side, Stage
from testkit.helpers import eventually
from testkit.proxy import reverse_proxy
from testkit.serving import in_process
from testkit.signoz.stand_in import KEY, stand_in
from testkit.telemetry import guarded_run, span, traces_request
from tests.console import shipping
from tests.console.browsing import PHONE, chromium, open_page, second_click_sends, send_twice
from tests.console.test_pages import CURED, INCIDENT, LEASE, store
from tests.explain.scripted import CutOff, scripted

pytestmark = [pytest.mark.xdist_group("on-call"), pytest.mark.timeout(300)]

HERE = Path(__file__).parent
THREAD = {"configurable": {"thread_id": "order-7"}}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def model():
    with scripted("Nothing.") as model:
        yield model


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("on-call")
    with SqliteSaver.from_conn_string(str(folder / "checkpoints.db")) as saver:
        graph = shipping.builder.compile(saver)
        graph.invoke({"zip": "99999"}, THREAD)
        graph.invoke(Command(resume=True), THREAD)
    settings = {"graph": f"{HERE}/shipping.py:builder", "gate": f"{HERE}/shipping.py:shipped_to_new_york"}
    config = {
        "graphs": {"shipping": {**settings, "checkpoints": str(folder / "checkpoints.db")}},
        "models": {"use": {"name": "scripted-model", "url": model.url}, "investigate": False, "deadline": "5m"},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REKNIT_HOME", str(folder))
        with in_process(folder, Config.model_validate(config)) as served:
            yield served


@contextmanager
def signed_in(browser, served, url=None, **options):
    url = url or served.url
    link = served.http.post("/api/v1/console/links", headers=served.bearer("operator")).json()["path"]
    with open_page(browser, url, url + link, **options) as page:
        yield page


@pytest.fixture(scope="module")
def tab(browser, server):
    with signed_in(browser, server, failed_requests=True) as page:
        yield page


@pytest.fixture
def phone(tab):
    size = tab.viewport_size
    tab.set_viewport_size(PHONE)
    yield tab
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
    tab.set_viewport_size(size)


def figure(page, label):
    return page.locator(".stat", has=page.get_by_text(label, exact=True)).locator("b")


def cells(page, column):
    return page.locator(f"tbody tr > :nth-child({column})")


def ask(served, id, **fields):
    question = {"id": id, "service": "shop", "tool": "pay", "explanation": "Too dear.", **fields}
    served.http.post("/api/v1/approvals", json=question, headers=served.bearer("agent")).raise_for_status()


def command(served, *words):
    variables = {"REKNIT_URL": served.url, **{token_variable(role): served.tokens[role] for role in ("operator",)}}
    return CliRunner().invoke(app, words, env={**variables, "COLUMNS": "200"}).output


def costly_runs(service):
    """In the last hour: $1 in a session, $2 estimated in none, and $0.50 on a judge. Before it: $1, twice."""
    now = time.time()
    chat = {names.SESSION: "chat-1", names.REQUEST_MODEL: "gpt-4o"}
    runs = [guarded_run(service=service, cost=1.0, start=now - 60 * ago, stamp=chat) for ago in (10, 75, 100)]
    stream = {names.ESTIMATED: True, names.REQUEST_MODEL: "gpt-4o"}
    runs.append(guarded_run(service=service, cost=2.0, start=now - 60, stamp=stream))
    root = runs[0][-1]
    judged = {names.KIND: names.SCORE, names.JUDGE_MODEL: "mini", names.JUDGE_COST: 0.5, names.JUDGE_INPUT_TOKENS: 9}
    score = span("score", {**chat, names.RUN_ID: root.span_id, names.RUN_NAME: "answer", **judged}, parent=root)
    return [*(one for run in runs for one in run), score]


def check_costs(page, service):
    page.goto(f"/costs?period=1h&by=session&service={service}")
    expect(figure(page, "Spend")).to_have_text("≈ $3.50")
    expect(cells(page, 1)).to_have_text([re.compile(r"No session\s+1 estimated"), re.compile(r"chat-1\s+judge \$0.5")])
    expect(cells(page, 3)).to_have_text(["≈ $2.00", "$1.50"])
    page.get_by_role("link", name="Model", exact=True).click()
    expect(cells(page, 1)).to_contain_text(["gpt-4o", "mini (judge)"])
    page.get_by_role("link", name="24h").click()
    expect(figure(page, "Spend")).to_have_text("≈ $5.50")


def test_costs_are_of_the_period_and_their_rows_add_up(server, tab):
    server.send(costly_runs("billing"))
    check_costs(tab, "billing")
    cut = server.get("costs", by="session", service="billing", hours=1, limit=1)
    assert (cut["total"]["priced_usd"], cut["rows"][0]["priced_usd"], cut["rest"]["priced_usd"]) == (3.5, 2, 1.5)


def test_a_filter_agrees_with_its_figures_after_back_and_arrow_keys_do_not_send_it(server, tab):
    server.send([one for name in ("alpha", "beta") for one in guarded_run(service=name, start=time.time())])
    tab.goto("/costs?by=service")
    choice = tab.get_by_role("combobox", name="Service")
    choice.select_option("beta")
    expect(cells(tab, 1)).to_have_text(["beta"])
    tab.go_back()
    expect(tab.locator("tbody")).to_contain_text("alpha")
    expect(choice).to_have_value("")
    for key in ("ArrowDown", "ArrowDown", "ArrowUp"):
        choice.press(key)
    assert "service=" not in tab.url
    expect(choice).to_have_value("alpha")
    choice.press("Enter")
    expect(cells(tab, 1)).to_have_text(["alpha"])


def test_rows_under_a_resting_pointer_go_on_updating(browser, server):
    server.send(guarded_run(service="resting", start=time.time()))
    with signed_in(browser, server) as page:
        page.clock.install()
        page.goto("/runs?service=resting")
        page.locator("tbody tr").hover()
        server.send(guarded_run(service="resting", start=time.time()))
        page.clock.fast_forward(4000)
        expect(page.locator("tbody tr")).to_have_count(2)


def test_an_incident_shows_its_present_level_and_a_relapses_own_time(server, phone):
    healed = Judgement(design="holdout", verdict="healed", treated=Side(units=40, share=0.0, by_session=False))
    lease = replace(LEASE, judgement=healed, ended_at=CURED + 60, ended_because="reverted")
    detections = [(CURED - 590, CURED - 600), (CURED, CURED - 10)]
    stages = tuple(Stage(name="detect", at=at, summary="", evidence={"onset": onset}) for at, onset in detections)
    before = Side(units=30, share=0.53, by_session=True)
    changes = {"onset": CURED - 600, "stages": stages, "treatments": (lease,), "before": before, "level": 0.51}
    store(server, replace(INCIDENT, state="escalated", **changes))
    phone.goto("/incidents")
    expect(phone.locator("#incident-abc123")).to_contain_text(re.compile(r"53%\s+→\s+51%\s*now"))
    expect(phone.get_by_text(re.compile(r"shop · \d+ min ago · 51% now"))).to_be_visible()
    phone.locator("#incident-abc123 a").click()
    expect(phone.get_by_role("link", name="Whole incident")).to_have_attribute("aria-current", "true")
    expect(phone.locator("#story")).to_contain_text("10 s after the fault came back")
    expect(phone.locator(".sides")).to_contain_text(re.compile("of 30 sessions.*of 40 runs", re.DOTALL))
    assert not re.search(r"\bunits?\b", phone.locator("main").inner_text(), re.IGNORECASE)
    assert "51% now" in command(server, "incidents", "abc123")


def test_an_approval_whose_agent_has_died_says_so_and_its_run_is_lost(server, phone):
    tool, _, root = guarded_run(start=time.time() - 60)
    server.send([tool])
    ask(server, "deadbeef01", run_id=root.span_id, session="chat-9")
    assert not server.get(f"runs/{root.span_id}")["run"]["lost"]
    approvals = ApprovalStore(server.services.database)
    approvals.change("deadbeef01", lambda approval: replace(approval, heard_at=time.time() - 55))
    phone.goto("/approvals")
    row = phone.locator("#approval-deadbeef01")
    expect(row).to_contain_text(re.compile(r"shop · chat-9 · .*\d:\d\d.*Agent not waiting", re.S), use_inner_text=True)
    row.get_by_role("link").click()
    send_twice(phone.get_by_role("button", name="Approve"))
    expect(phone.locator(".heading .badge.warn")).to_have_text("Approved, not used")
    assert "not used" in command(server, "approvals", "show", "deadb")
    phone.get_by_role("link", name="Open the run").click()
    expect(phone.locator(".heading .badge")).to_have_text("Lost")
    assert ": lost" in command(server, "runs", root.span_id[:12])


def test_a_write_of_unknown_outcome_is_asked_as_a_fact_and_a_mistake_keeps_what_was_typed(server, tab):
    ask(server, "write1", kind="unknown_write")
    tab.goto("/approvals/write1")
    expect(tab.locator("#decide button")).to_have_text(["It happened", "It did not happen"])
    expect(tab.locator("#decide button.danger")).to_have_count(0)
    tab.get_by_label("Note").fill("Checked the ledger")
    tab.get_by_label("what it gave").fill("{receipt: 7}")
    tab.get_by_role("button", name="It happened").click()
    expect(tab.get_by_role("alert")).to_contain_text("begins as JSON")
    expect(tab.get_by_label("Note")).to_have_value("Checked the ledger")
    expect(tab.get_by_label("what it gave")).to_have_value("{receipt: 7}")
    tab.get_by_label("what it gave").fill('{"receipt": 7}')
    tab.get_by_role("button", name="It happened").click()
    expect(tab.locator(".heading .badge")).to_have_text("Happened")
    tab.goto("/activity")
    expect(cells(tab, 1).first).to_contain_text(
        'The request about pay in shop (approval write1) was answered "It happened"'
    )


class Account:
    def __init__(self):
        self.iban = "DE02"
        self.api_key = "sk-never-shown"


def test_an_approval_raised_in_a_langgraph_thread_is_answered_here(server, tab, monkeypatch):
    monkeypatch.setenv("REKNIT_URL", server.url)
    monkeypatch.setenv(token_variable("agent"), server.tokens["agent"])
    paid = []

    @reknit.tool
    def pay(account, amount):
        paid.append(amount)

    plan = reknit.Plan(
        goal="Pay a little",
        steps=[reknit.Step("pay", require="args.amount <= 400")],
        ask=True,
        thresholds={"roll_back": 1, "stop": 1},
    )
    builder = StateGraph(shipping.State).add_node("pay", lambda state: pay(Account(), 450)).add_edge(START, "pay")
    reknit.init(service="payments")
    try:
        with SqliteSaver.from_conn_string(":memory:") as saver:
            graph = builder.compile(saver)
            with reknit.run("pay", plan=plan, session="chat-3") as run:
                (waiting,) = graph.invoke({}, THREAD)["__interrupt__"]
            reknit.flush()
            tab.goto(f"/runs/{run.id}")
            expect(tab.locator(".heading .badge")).to_have_text("Paused")
            assert ": paused" in command(server, "runs", run.id)
            assert "paused at an interrupt" in command(server, "explain", run.id)
            tab.get_by_role("link", name="Open the approval").click()
            expect(tab).to_have_url(f"{server.url}/approvals/{waiting.id}")
            expect(tab.locator(".heading")).to_contain_text("session chat-3")
            expect(tab.locator(".call")).to_contain_text(re.compile(r'Account.*"iban": "DE02"', re.DOTALL))
            assert "sk-never-shown" not in tab.content()
            tab.get_by_role("button", name="Approve").click()
            expect(tab.locator(".heading .badge")).to_contain_text("Approved, not used")
            assert paid == []
            with reknit.run("pay", plan=plan, session="chat-3"):
                graph.invoke(None, THREAD)
    finally:
        reknit.shutdown()
    assert paid == [450]
    tab.reload()
    expect(tab.locator(".heading .badge.good")).to_have_text("Approved")


def failed_run(**fields):
    tool, model, root = guarded_run(start=time.time() - 100, error=True, message="no seats", duration=62.0, **fields)
    name = "execute_tool search_the_whole_inventory_of_partner_airlines_for_seats"
    tool = replace(tool, name=name, start=root.start + 61, duration=1.0, error=True, message="no seats")
    common = {names.RUN_ID: root.span_id}
    wait = span(plan_names.APPROVAL, common, parent=tool, start=root.start + 1, duration=60.0)
    unpriced = span("chat", {**common, names.KIND: names.MODEL_CALL, names.INPUT_TOKENS: 5}, parent=root, duration=0.5)
    return [wait, tool, model, unpriced, root]


def test_a_failed_run_opens_on_its_failed_call_and_counts_a_wait_once(server, tab):
    _, tool, *_, root = spans = failed_run(name="ΕΠΙΣΤΡΟΦΉ Straße")
    server.send(spans)
    tab.goto("/runs")
    tab.get_by_role("searchbox").fill("επιστροφή STRASSE")
    tab.keyboard.press("Enter")
    expect(cells(tab, 9)).to_have_text(["≥ $0.0100"])
    tab.locator("tbody a").click()
    expect(tab.locator("#detail h2")).to_have_text(tool.name)
    name = tab.locator("#waterfall [aria-current] a")
    assert name.evaluate("link => link.scrollWidth <= link.clientWidth") and name.inner_text() == tool.name
    expect(tab.locator(f"#span-{root.span_id} td").nth(3)).to_have_text("500 ms")


def test_the_chat_formats_its_answer_links_a_span_warns_of_a_cut_and_has_an_address(server, model, phone):
    _, tool, *_, root = spans = failed_run()
    server.send(spans)
    long_answer = "\n".join(["- a line"] * 40) + "\n\n![x](http://127.0.0.1:1/x) [y](http://127.0.0.1:1/y)"
    cause = CutOff(f"It **began** in `{tool.span_id}`, and")
    model.requests.clear()
    model.replies[:] = [long_answer, [("explain", {"id": root.span_id})], cause]
    phone.goto("/ask")
    for count, question in enumerate(["What is up?", "Why did it fail?"], 1):
        phone.get_by_label("Your question").fill(question)
        phone.get_by_role("button", name="Ask", exact=True).click()
        expect(phone.locator(".turn[aria-busy=false]")).to_have_count(count)
    last = phone.locator(".turn").last
    expect(last.locator(".answer")).to_be_in_viewport(ratio=1)
    assert model.requests[-1]["messages"][1]["content"] == "What is up?"
    assert re.search("/ask/[0-9a-f]{16}$", phone.url)
    phone.reload()
    expect(phone.locator(".answer li")).to_have_count(40)
    expect(phone.locator(".answer img, .answer a")).to_have_text([tool.span_id])
    expect(last.locator("strong")).to_have_text("began")
    expect(last.locator(".notice")).to_contain_text("cut off")
    last.locator(".answer a").click()
    expect(phone).to_have_url(f"{server.url}/runs/{root.span_id}?span={tool.span_id}")


def test_a_fork_takes_text_and_an_answer_and_is_started_once(server, tab):
    tab.goto("/rewind/timeline?id=order-7")
    expect(tab.locator("form.fields")).to_contain_text("This run asked: Ship to 99999?")
    tab.get_by_label("State").fill("zip 10001")
    tab.get_by_label("Answers").fill("true")
    tab.get_by_role("button", name="Fork and run").click()
    expect(tab.get_by_role("alert")).to_contain_text("name=value")
    expect(tab.get_by_label("Answers")).to_have_value("true")
    tab.get_by_label("State").fill("zip=10001")
    send_twice(tab.get_by_role("button", name="Fork and run"))
    expect(tab.get_by_role("heading", level=1)).to_have_text("The fork passed where the original failed")
    assert len(server.get("rewind/jobs")) == 1
    tab.get_by_role("link", name="Edit and fork again").click()
    expect(tab.get_by_label("State")).to_have_value("zip=10001")
    tab.goto("/rewind")
    expect(tab.locator("tr", has_text="Fork of")).to_contain_text(re.compile(r"state zip = 10001.*Passed", re.DOTALL))


def test_past_pauses_are_listed_and_an_unknown_address_gets_a_page(server, tab):
    tab.goto("/")
    send_twice(tab.get_by_role("button", name="Pause new cures"))
    assert not second_click_sends(tab.get_by_role("button", name="Resume cures"))
    tab.get_by_role("button", name="Resume cures").click()
    tab.get_by_role("link", name="Past pauses").click()
    expect(cells(tab, 1)).to_contain_text(["Resumed", "Paused"])
    expect(cells(tab, 1)).to_have_count(2)
    assert tab.goto("/no/such/page").status == 404
    expect(tab.get_by_role("heading", level=1)).to_have_text("Not found")
    assert server.http.get("/api/v1/nothing").json() == {"detail": "Not Found"}


def test_a_supervisor_that_stops_is_not_shown_as_live_nor_its_fork_as_running(browser, tmp_path):
    with reverse_proxy() as proxy, in_process(tmp_path) as first:
        now = time.time()
        job = Job(id="a1", kind="fork", graph="g", of="t", started_by="me", started_at=now, ends_by=now + 1200)
        Jobs(first.services.database, time.time).save(job)  # as a process did that has since gone
        proxy.urls = [first.url]
        with signed_in(browser, first, proxy.url, failed_requests=True) as page:
            page.goto("/ask")
            expect(page.get_by_role("main")).to_contain_text("in reknit.yaml")  # before any question
            page.goto("/rewind/jobs/a1")
            expect(page.get_by_role("heading", level=1)).to_have_text("The fork was stopped")
            page.goto("/runs")
            page.get_by_role("heading", level=1).select_text()
            expect(page.locator("#live")).to_have_text("Paused")
            proxy.urls = []
            expect(page.locator("#live")).to_have_text("Not updating")


def test_a_session_works_on_every_replica_behind_a_proxy(browser, tmp_path, postgres_url):
    config = Config.model_validate({"console": {"hosts": ["localhost"]}})
    with (
        in_process(tmp_path, config, postgres_url) as one,
        in_process(tmp_path, config, postgres_url) as other,
        reverse_proxy(keeps_host=False) as proxy,
    ):
        proxy.urls = [one.url, other.url]
        ask(other, "write2", kind="unknown_write")
        with signed_in(browser, one, proxy.url.replace("127.0.0.1", "localhost")) as page:
            page.goto("/approvals/write2")
            page.get_by_label("what it gave").fill("sent")
            page.get_by_role("button", name="It did not happen").click()
            expect(page.get_by_role("alert")).to_contain_text("You gave a result")
            send_twice(page.get_by_role("button", name="It happened"))
            expect(page.locator(".heading .badge")).to_have_text("Happened")
            assert [action["action"] for action in other.get("cures")["actions"]] == ["reject"]
            cookies = page.context.cookies()
            page.get_by_role("button", name="Sign out").click()
            page.wait_for_url(re.compile("/sign-in"))
            page.context.add_cookies(cookies)
            for replica in (one, other):
                proxy.urls = [replica.url]
                page.goto("/runs")
                expect(page.get_by_role("heading", level=1)).to_have_text("Sign in to Reknit")


def test_the_pages_hold_with_signoz_as_the_evidence(browser, tmp_path, monkeypatch):
    monkeypatch.setenv("SIGNOZ_API_KEY", KEY)
    with stand_in() as signoz:
        _, tool, *_, root = spans = failed_run(name="ΕΠΙΣΤΡΟΦΉ")
        cured = [one for _ in range(6) for one in guarded_run(start=CURED + 6, stamp={names.TREATED: "lease1"})]
        signoz.ingest("traces", traces_request([*costly_runs("billing"), *spans, *cured]))
        config = Config.model_validate({"signoz": {"url": signoz.url, "otlp": signoz.url}})
        with in_process(tmp_path, config) as served, signed_in(browser, served, failed_requests=True) as page:
            expect(page.locator("#services")).to_contain_text("≈ $5.50")
            check_costs(page, "billing")
            page.goto("/runs?q=επιστροφή")
            expect(cells(page, 9)).to_have_text(["≥ $0.0100"])
            page.locator("tbody a").click()
            expect(page.locator("#detail h2")).to_have_text(tool.name)
            link = page.get_by_role("link", name="Open in SigNoz")
            expect(link).to_have_attribute("href", f"{signoz.url}/trace/{root.trace_id}")
            store(served, INCIDENT)
            page.goto("/incidents/abc123")
            expect(page.locator("#chart")).to_contain_text("Treated")
            signoz.down = True
            eventually(lambda: served.services.supervisor.evidence_error)
            page.goto("/")
            expect(page.locator("#notices")).to_contain_text("The evidence cannot be read")
            expect(page.locator("#incident-abc123")).to_be_visible()


def test_a_search_in_signoz_reaches_every_run(tmp_path, monkeypatch):
    monkeypatch.setenv("SIGNOZ_API_KEY", KEY)
    monkeypatch.setattr("reknit.evidence.signoz.search.REACH", 4)
    now = int(time.time())
    old = guarded_run(name="refund", start=now - 5000, error=True, stamp={names.SESSION: "chat-1"})
    newer = [guarded_run(start=now - 100 + index // 2) for index in range(9)]  # two at each instant
    with stand_in() as signoz:
        signoz.ingest("traces", traces_request([one for run in (old, *newer) for one in run]))
        config = Config.model_validate({"signoz": {"url": signoz.url, "otlp": signoz.url}})
        with in_process(tmp_path, config) as served:

            def pages(**asked):
                found = served.get("search", **asked)
                yield [run["id"] for run in found["runs"]]
                if found["before"]:
                    yield from pages(**{**asked, "before": found["before"]})

            oldest = [old[-1].span_id]
            assert list(pages(q="chat-1")) == list(pages(status="failed")) == [oldest]
            assert list(pages(q="REFUND"))[-1] == oldest
            assert sorted(id for page in pages() for id in page) == sorted(run[-1].span_id for run in (old, *newer))
