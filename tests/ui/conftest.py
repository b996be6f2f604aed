import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.labs.base import require

PATIENCE_SECONDS = 180
PATIENCE_MS = 1000 * PATIENCE_SECONDS


@pytest.fixture(scope="module")
def browser():
    # Playwright runs an event loop in this thread, which other modules' tests must not find.
    require("chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[loopback_only], timeout=PATIENCE_MS
        )


@pytest.fixture
def page(browser):
    """A test fails if its page throws an error or asks for anything from another host."""
    context = browser.new_context(viewport={"width": 1500, "height": 1000}, timezone_id="Asia/Tokyo")
    context.set_default_timeout(PATIENCE_MS)
    page, problems = context.new_page(), []
    own = ("http://127.0.0.1:", "file:", "blob:", "data:")
    page.on("pageerror", lambda error: problems.append(error.message))
    page.on("request", lambda request: request.url.startswith(own) or problems.append(request.url))
    page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
    yield page
    context.close()
    assert not problems
