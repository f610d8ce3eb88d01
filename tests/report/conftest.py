import io
import os
import shutil
import time

import numpy as np
import pytest
from PIL import Image

from scene4d.experiments.commands.view import open_viewer
from scene4d.experiments.config.composition import compose_jobs

_BROWSER_FLAGS = (
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
)
_TIMEOUT_S = 90
_THROTTLE_WAIT = "new Promise(resolve => setTimeout(resolve, 120))"


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium with software WebGL. Without one, such tests skip, or fail in CI."""
    names = os.environ.get("SCENE4D_BROWSER", "chromium"), "chromium-browser", "google-chrome"
    executable = next(filter(None, map(shutil.which, names)), None)
    if executable is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH, or named by SCENE4D_BROWSER")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=_BROWSER_FLAGS)


class ViewerTab:
    """A viewer's page, with its errors and every URL that it has requested."""

    def __init__(self, page, url):
        self.page = page
        self.url = url
        self.requested_urls = []
        self.errors = []
        page.set_default_timeout(1000 * _TIMEOUT_S)
        page.on("request", lambda request: self.requested_urls.append(request.url))
        page.on("websocket", lambda websocket: self.requested_urls.append(websocket.url))
        page.on("pageerror", self.errors.append)
        page.goto(f"{url}/?fixedDpr=1")
        page.add_style_tag(content=".mantine-Notification-root { display: none }")  # the warning about software WebGL

    def wait_until(self, predicate):
        deadline = time.monotonic() + _TIMEOUT_S
        while not predicate():
            assert time.monotonic() < deadline, self.page.inner_text("body")
            self.page.wait_for_timeout(200)

    def wait_for_screenshot(self, predicate):
        """Return the first screenshot of the 3D scene that satisfies `predicate`."""
        screenshots = []

        def take_and_check_screenshot():
            png = self.page.screenshot(clip={"x": 0, "y": 0, "width": 320, "height": 480})
            screenshots.append(np.asarray(Image.open(io.BytesIO(png)).convert("RGB")).astype(int))
            return predicate(screenshots[-1])

        self.wait_until(take_and_check_screenshot)
        return screenshots[-1]

    def wait_for_text(self, text):
        self.page.get_by_text(text).wait_for()

    def enter_search_text(self, text):
        self.page.locator("input.mantine-TextInput-input:visible").fill(text)

    def toggle_checkboxes(self, *names):
        """viser sends only the last change of any 50 ms, so each click waits that long on the page's own clock."""
        for name in names:
            self.page.evaluate(_THROTTLE_WAIT)
            self.page.get_by_label(name, exact=True).dispatch_event("click")
        self.page.evaluate(_THROTTLE_WAIT)


@pytest.fixture
def open_tab(browser):
    """Opens a URL. Afterwards, the page must have had no error and requested nothing from another origin."""
    tabs = []

    def open_url(url):
        tabs.append(ViewerTab(browser.new_page(viewport={"width": 650, "height": 480}), url))
        return tabs[-1]

    yield open_url
    for tab in tabs:
        tab.page.close()
        allowed_prefixes = tab.url, tab.url.replace("http", "ws"), "data:", "blob:"
        assert not tab.errors
        assert len(tab.requested_urls) > 1
        assert all(url.startswith(allowed_prefixes) for url in tab.requested_urls)


@pytest.fixture
def start_viewer():
    """Starts `scene4d view` on a free port, and returns the viewer once it has drawn."""
    viewers = []

    def start(run_directory, *overrides):
        (job,) = compose_jobs("view", [f"run={run_directory}", "port=0", "device=cpu", *overrides])
        viewers.append(open_viewer(job.command_config))
        viewers[-1].request_redraw().result()
        return viewers[-1]

    yield start
    for viewer in viewers:
        viewer.close()
