"""The pages of rollouts, in Chromium."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from reknit.client.api import Api
from tests.console.browsing import PHONE, chromium, open_page, send_twice, serious_findings

pytestmark = pytest.mark.timeout(600)


def test_an_operator_starts_a_rollout_watches_both_sides_and_stops_it(service):
    served = service.served

    def link(role):
        with closing(Api(served.url, served.tokens[role])) as api:
            return served.url + api.sign_in_link().path

    with chromium() as browser, open_page(browser, served.url, link("operator"), failed_requests=True) as page:
        page.get_by_role("link", name="Rollouts").click()
        page.get_by_label("What changes").select_option("prompt")
        page.get_by_label("Name").fill("answer")
        page.get_by_label("New value").fill("<b>v2</b>")
        page.get_by_label("Margin").fill("30")
        page.get_by_role("button", name="Start the rollout").click()
        expect(page.get_by_role("alert")).to_contain_text("no version '<b>v2</b>'")
        assert serious_findings(page) == []
        page.get_by_label("New value").fill("v2")
        page.get_by_label("Judge").fill("200%")
        page.get_by_role("button", name="Start the rollout").click()
        expect(page.get_by_role("alert")).to_contain_text("from 0.1 to 100")
        page.get_by_label("Judge").fill("")
        send_twice(page.get_by_role("button", name="Start the rollout"))
        expect(page.get_by_role("heading", name="Prompt answer → v2")).to_be_visible()

        (rollout,) = served.get("rollouts")
        service.until(rollout["id"], lambda rollout: rollout["verdict"] and len(rollout["points"]) > 1)
        expect(page.get_by_text("Proved, holding")).to_be_visible()  # with no reload
        for side in ("treated", "holdout"):
            assert len(page.locator(f".chart .{side} polyline").get_attribute("points").split()) > 1
        page.get_by_role("link", name="A run's time").click()
        expect(page.get_by_role("img", name="A run's time so far")).to_be_visible()
        page.emulate_media(color_scheme="dark")
        page.set_viewport_size(PHONE)
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
        assert serious_findings(page) == []

        with open_page(browser, served.url, link("viewer")) as viewer:
            viewer.goto(f"/rollouts/{rollout['id']}")
            expect(viewer.get_by_text("Proved, holding")).to_be_visible()
            expect(viewer.get_by_role("button", name="Stop the rollout")).to_have_count(0)
        page.get_by_role("button", name="Stop the rollout").click()
        send_twice(page.get_by_role("button", name="Stop it now"))
        expect(page.get_by_text("stopped it")).to_be_visible()
    assert [one["action"] for one in served.get("cures")["actions"]] == ["stop-rollout", "start-rollout"]
