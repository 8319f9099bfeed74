"""`sparkloom ui` as users start it, and a headless Chromium to look at it."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

# So that Chromium itself calls no other host.
_QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server"),
]
LAPTOP, NARROW = {"width": 1366, "height": 768}, {"width": 390, "height": 800}


def chromium_path():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def chromium(*flags):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path(), args=[*_QUIET, *flags])
        try:
            yield browser
        finally:
            browser.close()


class Ui:
    def __init__(self, remote, *flags, env=None):
        command = [sys.executable, "-m", "sparkloom", "ui", "--remote", remote, "--json", *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env)
        self._url = None

    @property
    def url(self):
        """Waits for it to listen, so several can start at once."""
        self._url = self._url or json.loads(self.process.stdout.readline())["url"]
        return self._url

    @property
    def origin(self):
        return self.url.partition("/#")[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.process.terminate()
        self.process.stdout.close()
        return self.process.wait(60)


def signed_in(browser, ui, **options):
    """A page with its own cookies, on which `goto` takes a path such as "jobs"."""
    with browser.new_context() as first:
        page = first.new_page()
        page.goto(ui.url)
        page.wait_for_url("**/jobs")
        root, state = page.url.removesuffix("jobs"), first.storage_state()
    options = {"viewport": LAPTOP, "permissions": ["clipboard-read", "clipboard-write"], **options}
    page = browser.new_context(base_url=root, storage_state=state, **options).new_page()
    page.root = root
    return page


def rows_of(page, label):
    """The texts of a table's cells."""
    rows = page.get_by_role("group", name=label, exact=True).locator("tbody tr")
    script = (
        "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.replace(/\\s+/g, ' ').trim()))"
    )
    return rows.evaluate_all(script)


def fields_of(locator):
    return dict(
        zip(locator.locator("dt").all_inner_texts(), locator.locator("dd").all_inner_texts(), strict=True)
    )


def press(page, name):
    """A button that leads to another page."""
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    with page.expect_navigation():
        page.get_by_role("link", name=name, exact=True).first.click()
