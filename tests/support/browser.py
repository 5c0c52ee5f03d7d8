"""A real Chromium."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=240_000)


@contextmanager
def browsing(url, fragment=""):
    """Yields a page, and the list of its console errors."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, errors, addresses = browser.new_page(), [], []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: addresses.append(request.url))
        page.goto(url + fragment)
        yield page, errors
        assert all(address.startswith(url) for address in addresses)


def press(page, title):
    page.get_by_role("button", name=title, exact=True).click()
