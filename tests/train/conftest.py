"""A console, and Chromium to look at it."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from testkit import consoles

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=QUIET) as browser:
        yield browser


@pytest.fixture
def console(tmp_path):
    with consoles.serve(tmp_path / "stores", tmp_path / "runs") as console:
        yield console
    consoles.end_runs(tmp_path / "runs")


@pytest.fixture
def page(browser, console):
    """It fails the test on any error in the browser's console, and on any request to another address."""
    with browser.new_context(locale="en-US") as context:
        page, problems = context.new_page(), []
        page.may_fail = False  # the browser itself reports each request that fails
        page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        own = (f"http://{console.address}/", "data:")
        page.on("request", lambda request: request.url.startswith(own) or problems.append(request.url))
        yield page
        page.unroute_all(behavior="ignoreErrors")
        assert [problem for problem in problems if not (page.may_fail and "Failed to load resource" in problem)] == []
