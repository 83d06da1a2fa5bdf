"""Real Chromium, and a page in it that fails its test on any error."""

import shutil
from contextlib import closing, contextmanager

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from testkit.helpers import missing

TIMEOUT_MILLISECONDS = 120_000
DESK = {"width": 1440, "height": 900}
PHONE = {"width": 375, "height": 700}


@contextmanager
def chromium():
    """It must end with its module, since Playwright holds the thread's event loop."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        missing("Chromium is not installed")
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    with sync_playwright() as playwright, closing(playwright.chromium.launch(executable_path=program)) as browser:
        yield browser


@contextmanager
def open_page(browser, url, link=None, *, failed_requests=False, **options):
    """Signed in by the link, if there is one. An error in the browser, or a request to another site, fails the test."""
    with closing(browser.new_context(base_url=url, **{"viewport": DESK, **options})) as context:
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        page, problems = context.new_page(), []
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
        if link:
            page.goto(link, wait_until="commit")
            page.wait_for_url(f"{url}/")
        yield page
        assert [one for one in problems if not (failed_requests and one.startswith("Failed to load resource"))] == []


def send_twice(button):
    """As a double click does when the first answer is slow: both are sent, and the browser follows the second."""
    button.evaluate(
        """button => {
            const body = new URLSearchParams(new FormData(button.form, button));
            fetch(button.form.action, {method: "POST", body, keepalive: true, redirect: "manual"});
            button.click();
        }"""
    )


def second_click_sends(button):
    """Whether the form is sent by the second half of a double click, whose first half brought this page."""
    return button.evaluate(
        """button => {
            let sent = false;
            const note = event => { sent = true; event.preventDefault(); };
            button.form.addEventListener("submit", note);
            button.dispatchEvent(new MouseEvent("click", {bubbles: true, cancelable: true, detail: 2}));
            button.form.removeEventListener("submit", note);
            return sent;
        }"""
    )


def serious_findings(page):
    violations = Axe().run(page).response["violations"]
    return [
        (page.url, one["id"], node["html"][:200], node["failureSummary"])
        for one in violations
        for node in one["nodes"][:3]
        if one["impact"] in ("serious", "critical")
    ]
