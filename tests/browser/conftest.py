"""A browser that may reach only local files and the test's own review server, and that server."""

import os
import re
import shutil
import signal
import time
from contextlib import suppress

import pytest

from nsaad_bids.workflows import pages, review, summary
from tests.conftest import skip_or_fail
from tests.fixtures.application import start_job, wait_for_exit_status

TIMEOUT_SECONDS = 60
RENDERERS = ((pages, "render_subject", pages.render_subject), (summary, "render_cohort", pages.render_cohort))


def wait_until(get_result):
    """Return the first truthy result of `get_result`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := get_result()):
        assert time.monotonic() < deadline, f"no result within {TIMEOUT_SECONDS} s"
        time.sleep(0.05)
    return result


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        skip_or_fail("needs chromium on the PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser):
    """Open a file or a URL, each in a new browser profile.

    The test fails if a script throws, or if a page requests anything outside its own server.
    """
    contexts, errors = [], []

    def open_in_new_context(target, rater=None):
        is_served = isinstance(target, str)
        url = target if is_served else target.as_uri()
        context = browser.new_context(offline=not is_served, viewport={"width": 1366, "height": 680})
        context.set_default_timeout(1000 * TIMEOUT_SECONDS)
        contexts.append(context)
        allowed = ("data:", "blob:", "http://127.0.0.1:" if is_served else url.rpartition("/")[0])
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("request", lambda request: request.url.startswith(allowed) or errors.append(request.url))
        if not is_served:
            context.on("console", lambda message: message.type != "error" or errors.append(message.text))
        page = context.new_page()
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(url)
        if rater:
            page.locator("dialog input" if is_served else "#rater").fill(rater)
            page.keyboard.press("Enter")
        return page

    yield open_in_new_context
    for context in contexts:
        context.close()
    assert not errors


@pytest.fixture
def rendered_study(stub_study, monkeypatch):
    """The unprocessed stub dataset, with the product's own pages."""
    for module, name, renderer in RENDERERS:
        monkeypatch.setattr(module, name, renderer)
    return stub_study


class ReviewServer:
    """`nsaad ... review`, in a process of its own."""

    def __init__(self, study, port):
        earlier_logs = set(study.out.glob("logs/*_review_*.log"))
        self.process = start_job(study.bids, study.out, "review", "--no-browser", "--port", port)

        def find_address():
            assert self.process.is_alive()
            logs = set(study.out.glob("logs/*_review_*.log")) - earlier_logs
            return re.search(r"http://(.+?):(\d+)/(.+?)/\S+(?=\n)", "".join(log.read_text() for log in logs))

        address = wait_until(find_address)
        self.url, self.host, self.port, self.token = address[0], address[1], int(address[2]), address[3]

    def stop(self, signal_number=signal.SIGTERM):
        with suppress(ProcessLookupError):
            if self.process.is_alive():
                os.kill(self.process.pid, signal_number)
        return wait_for_exit_status(self.process)


@pytest.fixture
def start_server(monkeypatch):
    monkeypatch.setattr(review, "UPDATE_DELAY_SECONDS", 0.2)
    servers = []

    def start(study, port=0):
        servers.append(ReviewServer(study, port))
        return servers[-1]

    yield start
    for server in servers:
        server.stop(signal.SIGKILL)
