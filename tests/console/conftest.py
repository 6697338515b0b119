import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def console(browser, start_daemon, bundle_file):
    """Gives a daemon and its page on a 7-inch screen. A script error or a foreign request fails the test."""
    context, faults = browser.new_context(viewport={"width": 800, "height": 480}, has_touch=True), []

    def start(*args, **options):
        daemon = start_daemon("--model", bundle_file, *args, **options)
        page, home = context.new_page(), f"http://127.0.0.1:{daemon.port}/"
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith(home) or faults.append(request.url))
        page.goto(home)
        expect(page.get_by_role("button", name="Next patient")).to_be_visible()
        return daemon, page

    yield start
    context.close()
    assert not faults
