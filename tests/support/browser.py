"""Headless Chromium, which can reach loopback alone."""

import contextlib
import json
import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=60_000)

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium():
    names = (os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium: install it, or name it in CHROMIUM")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=_QUIET) as browser,
    ):
        yield browser


@contextlib.contextmanager
def watched_page(browser, folder):
    """Fails on a script's error, a breach of the policy, or a request to elsewhere.

    It leaves a screenshot in `folder`.
    """
    with browser.new_context(viewport={"width": 1200, "height": 900}, locale="en-US") as context:
        page, faults, origins = context.new_page(), [], set()
        page.on("pageerror", faults.append)
        page.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        page.on("request", lambda request: origins.add(request.url.split("/")[2]))
        yield page
        page.screenshot(path=folder / "page.png", full_page=True)
    assert (faults, len(origins)) == ([], 1)


def sign_in(page, url, key, view=""):
    page.goto(f"{url}/ui#/{view}")
    enter_key(page, key)


def enter_key(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.insert_text(key)
    page.keyboard.press("Enter")


def press(within, name):
    within.get_by_role("button", name=name, exact=True).press("Enter")


def agree(page, verb, *words):
    """Waits for a dialog that has each of `words`, and presses its button."""
    dialog = page.get_by_role("dialog")
    for some in words:
        expect(dialog).to_contain_text(some)
    press(dialog, verb)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def run_example(page, **keys):
    """Runs the command under "Call it" in a shell, for one token, and returns the answer."""
    command = region(page, "Call it").locator("pre").inner_text()
    shell = ["sh", "-c", command.replace('"max_tokens":64', '"max_tokens":1')]
    return json.loads(subprocess.check_output(shell, env={"PATH": os.environ["PATH"]} | keys))


def drop(page, *paths):
    """As from a file manager: the page gets real entries, folders too."""
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 600, "y": 250, "data": data})
    session.detach()
