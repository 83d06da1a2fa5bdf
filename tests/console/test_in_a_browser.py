"""Each flow, in Chromium, against one running demo. The model behind the chat is scripted."""

import re
import time

import httpx2
import pytest
from playwright.sync_api import expect

from reknit.protocol import names
from reknit.protocol.records import Log
from testkit.helpers import eventually
from testkit.telemetry import guarded_run, logs_request, span, traces_request
from tests.console.browsing import PHONE, send_twice, serious_findings
from tests.console.stage import MARKUP

pytestmark = [pytest.mark.xdist_group("demo"), pytest.mark.timeout(600)]


def export(stage, signal, request):
    headers = {"Authorization": f"Bearer {stage.rig.sandbox.tokens['agent']}", "Content-Type": "application/x-protobuf"}
    url, body = f"{stage.url}/v1/{signal}", request.SerializeToString()
    httpx2.post(url, content=body, headers=headers, timeout=120, trust_env=False).raise_for_status()


def accessible(page):
    """In light on a desk, and in dark on a phone, where nothing may stick out sideways."""
    assert serious_findings(page) == []
    size = page.viewport_size
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size(PHONE)
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    assert serious_findings(page) == []
    page.emulate_media(color_scheme="light")
    page.set_viewport_size(size)


def test_a_link_signs_in_and_leaves_no_secret_behind(stage):
    link = stage.link("operator")
    with stage.page(None) as page:
        page.goto(link, wait_until="commit")
        expect(page.get_by_role("heading", name="Signals")).to_be_visible()
        history = page.context.new_cdp_session(page).send("Page.getNavigationHistory")["entries"]
        assert [entry["url"] for entry in history if "#" in entry["url"]] == []
        assert page.evaluate("document.cookie") == ""

        page.get_by_role("button", name="Sign out").click()
        page.goto("/costs")
        accessible(page)
        page.get_by_label("Viewer or operator token").fill(stage.rig.sandbox.tokens["viewer"])
        page.keyboard.press("Enter")
        expect(page).to_have_url(f"{stage.url}/costs")


def test_a_waiting_call_is_approved_and_then_made(stage):
    with stage.traveller() as agent, stage.page() as page:
        page.get_by_role("link", name="Approvals").click()
        expect(page.get_by_role("link", name="book_flight")).to_be_visible()  # it arrives with no reload
        accessible(page)
        page.get_by_role("link", name="book_flight").click()
        for words in ("Book a flight under $400", "search_flights, once", "requires args.price <= 400", '"price": 450'):
            expect(page.get_by_role("main")).to_contain_text(words)
        accessible(page)
        page.get_by_label("Note").fill("Only this once")
        page.evaluate("new Promise(done => document.addEventListener('updated', done))")  # it must keep what was typed
        page.get_by_role("button", name="Approve").click()
        expect(page.get_by_text("Only this once")).to_be_visible()
        assert agent.communicate(timeout=120)[0] == "booked at 450\n"


def test_a_rejected_call_is_not_made(stage):
    with stage.traveller() as agent, stage.page() as page:
        (asked,) = eventually(lambda: stage.rig.sandbox.api.get("/api/v1/approvals", state="pending"))
        page.goto(f"/approvals/{asked['id']}")
        page.get_by_role("button", name="Reject").click()
        expect(page.get_by_text("Rejected by")).to_be_visible()
        assert agent.communicate(timeout=120)[0] == ""


def test_a_fault_is_switched_on_and_its_proposed_cure_approved_and_reverted(stage):
    stage.warm_up()
    with stage.page() as page:
        page.get_by_role("link", name="Faults").click()
        switch = page.get_by_role("switch", name="Cost spike")
        switch.press("Space")
        expect(switch).to_be_checked()
        assert "cost_spike" in stage.rig.switches.on
        accessible(page)
        page.locator("#fault-cost_spike").get_by_role("link", name="Awaits approval").click()
        expect(page.locator("#story")).to_contain_text("waits for approval")
        send_twice(page.get_by_role("button", name="Approve switch_model"))
        expect(page.locator("#story")).to_contain_text("applied switch_model")
        page.get_by_role("button", name="Revert switch_model").click()
        send_twice(page.get_by_role("button", name="Revert and take over"))
        expect(page.locator("#story")).to_contain_text("has taken over")
    stage.rig.switches.set("cost_spike", False)
    actions = stage.rig.sandbox.api.get("/api/v1/cures")["actions"]
    assert [action["action"] for action in actions[:2]] == ["revert", "approve"]


def test_an_incident_is_watched_to_its_verdict(stage):
    incident = stage.incident("tool_errors", having="cured_at")
    with stage.page() as page:
        expect(page.locator("#cures")).to_contain_text("break_circuit")
        expect(page.locator("#signals")).to_contain_text(re.compile(r"Traces.*?Live\s+Metrics", re.DOTALL))
        accessible(page)
        page.locator(f"#incident-{incident['id']} a").click()
        verdict = stage.incident("tool_errors", having="verdict")["verdict"]
        expect(page.locator("#story")).to_contain_text(verdict.replace("_", " ").capitalize())
        expect(page.locator("#stages li")).to_contain_text(["Detect", "Diagnose", "Decide", "Heal", "Verify", "Report"])
        for label in ("Limit 30%", "cure applied", "Verdict", "Treated", "Holdout"):
            expect(page.locator("#chart")).to_contain_text(label, ignore_case=True)
        ends = page.evaluate(
            "['.treated .curve', '.limit line', '.holdout .curve'].map(one => document.querySelector(`#chart ${one}`))"
            ".map(line => line.getPointAtLength(line.getTotalLength()).y)"
        )
        assert ends[0] > max(ends[1:])  # lower on the screen
        size = page.locator("#chart").bounding_box()
        page.locator("#chart").hover(position={"x": size["width"] - 70, "y": 150})
        expect(page.locator("#chart .tooltip")).to_contain_text(re.compile(r"Treated: [\d.]+% \(\d+ of \d+\)"))
        accessible(page)

        page.get_by_role("link", name="Whole incident").click()
        expect(page.get_by_role("link", name="Whole incident")).to_have_attribute("aria-current", "true")
        assert page.url.endswith("?view=whole")
        page.locator(".chips a").first.click()
        expect(page.locator("#waterfall .tag.bad").first).to_have_text("failed")
        accessible(page)
        page.goto("/incidents")
        accessible(page)


def test_a_viewer_is_offered_no_action(stage):
    incident = stage.incident("tool_errors", having="cured_at")
    with stage.page("viewer") as page:
        for path in ("/", f"/incidents/{incident['id']}", "/faults"):
            page.goto(path)
            assert page.locator("form[method=post] button:enabled").evaluate_all("all => all.map(b => b.title)") == [
                "Sign out"
            ]


def test_runs_arrive_live_and_can_be_held_searched_and_opened_by_keyboard(stage):
    with stage.page() as page:
        page.goto("/runs")
        first = page.locator("tbody tr").first
        expect(first).not_to_have_id(first.get_attribute("id"))
        page.get_by_role("button", name="Live").click()
        expect(page.get_by_role("button", name="Paused")).to_be_visible()
        accessible(page)
        wanted = stage.rig.finished_runs(100)[0].id
        page.keyboard.press("/")
        page.keyboard.type(f"{wanted}\n")
        page.wait_for_url(re.compile(wanted))
        expect(page.locator("tbody tr")).to_have_count(1)
        page.keyboard.press("j")
        page.keyboard.press("Enter")
        expect(page).to_have_url(f"{stage.url}/runs/{wanted}")


def test_telemetry_is_shown_as_text(stage):
    spans = guarded_run(
        name=MARKUP, service=MARKUP, error=True, message=MARKUP, start=time.time(), stamp={MARKUP: MARKUP}
    )
    log = Log(service=MARKUP, time=time.time(), body=MARKUP, trace_id=spans[-1].trace_id, span_id=spans[-1].span_id)
    export(stage, "traces", traces_request(spans))
    export(stage, "logs", logs_request([log]))
    with stage.page() as page:
        for path in ("/", "/runs?q=bold", "/costs?by=run_name", f"/runs/{spans[-1].span_id}"):
            page.goto(path)
            expect(page.get_by_role("main")).to_contain_text(MARKUP)
            expect(page.locator("main img")).to_have_count(0)
        expect(page.locator("#detail .logs p")).to_have_text(MARKUP)


def test_a_run_of_5000_spans_can_be_paged_folded_and_searched(stage):
    root = guarded_run(service="batch", start=time.time())[-1]
    stamp = {names.RUN_ID: root.span_id}
    steps = [span(f"step {n}", stamp, parent=root, start=root.start + n / 500) for n in range(500)]
    calls = [span(f"call {n}", stamp, parent=steps[n // 9], error=n == 4321) for n in range(4499)]
    export(stage, "traces", traces_request([*calls, *steps, root]))
    with stage.page() as page:
        page.goto(f"/runs/{root.span_id}")
        page.get_by_role("button", name="Its 9 children").first.click()
        expect(page.locator("#waterfall tr[hidden]")).to_have_count(9)
        page.locator("text=Failures and guard events").click()
        expect(page.locator("#waterfall tbody tr")).to_have_count(1)
        page.get_by_role("link", name="call 4321").click()
        expect(page.locator("#detail h2")).to_have_text("call 4321")
        page.goto(f"/runs/{root.span_id}?span={calls[4321].span_id}")
        expect(page.locator("#waterfall [aria-current]")).to_contain_text("call 4321")
        page.locator(".pager >> text=Previous").click()
        expect(page.locator(".pager")).to_contain_text("Page 12 of 13")


def test_costs_are_grouped_and_the_theme_is_kept(stage):
    stage.warm_up()
    with stage.page() as page:
        page.get_by_role("link", name="Costs").click()
        expect(page.locator("tbody")).to_contain_text("gpt-4.1-mini")
        accessible(page)
        page.get_by_role("link", name="Service", exact=True).click()
        expect(page.locator("tbody")).to_contain_text("research-crew")
        page.go_back()
        expect(page.locator("tbody")).to_contain_text("gpt-4.1-mini")
        page.get_by_role("button", name="Switch between light and dark").click()
        page.reload()
        expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_the_chat_shows_its_tools_and_links_what_it_cites(stage):
    stage.incident("tool_errors", having="opened_at")
    with stage.page("viewer") as page:
        page.get_by_role("link", name="Ask").click()
        page.get_by_label("Your question").fill("What broke?")
        page.wait_for_load_state()  # the script that gives Enter its meaning
        page.keyboard.press("Enter")
        expect(page.locator(".turn[aria-busy=true] .tools")).to_have_text("list_incidents")  # streamed
        stage.may_answer.set()
        turn = page.locator(".turn[aria-busy=false]")
        expect(turn.locator(".tools")).to_have_text("list_incidents")
        expect(turn.locator(".answer")).to_contain_text(MARKUP)
        expect(turn.locator(".notice")).to_contain_text("987654")  # a figure that no tool returned
        accessible(page)
        turn.locator(".answer a").click()
        expect(page).to_have_url(re.compile("/incidents/"))


def test_a_failed_run_is_forked_and_compared(stage):
    with stage.page() as page:
        page.get_by_role("link", name="Rewind").click()
        expect(page.locator(".heatmap tr", has_text="work_out")).to_contain_text("20%")
        accessible(page)
        page.get_by_role("link", name="order-1045").click()
        page.get_by_label("Start again before").select_option("work_out#1")
        page.get_by_label("State").fill("policy = current\n")
        accessible(page)
        page.get_by_role("button", name="Fork and run").click()
        expect(page.get_by_role("region", name="Original")).to_contain_text("refunded 120.00 of 240.00")
        expect(page.get_by_role("region", name="Fork")).to_contain_text("refunded 240.00 of 240.00")
        expect(page.get_by_role("heading", level=1)).to_have_text("The fork passed where the original failed")
        accessible(page)
