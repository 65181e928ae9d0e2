"""A headless Chromium that can resolve no host but 127.0.0.1."""

import io
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

TIMEOUT_S = 60
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--enable-unsafe-swiftshader",  # WebGL without a GPU
]


@contextmanager
def open_browser_page(width=1000, height=700):
    """Yield a Playwright page that records exceptions in `errors` and URLs in `requests`."""
    executable_names = ("chromium", "chromium-browser", "google-chrome")
    executable_path = next(filter(None, map(shutil.which, executable_names)), None)
    if executable_path is None:
        pytest.skip("needs Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable_path, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(1000 * TIMEOUT_S)
        page.errors, page.requests = [], []
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("request", lambda request: page.requests.append(request.url))
        yield page
        browser.close()


def take_screenshot(page, **options):
    return np.asarray(Image.open(io.BytesIO(page.screenshot(**options))).convert("RGB"))
