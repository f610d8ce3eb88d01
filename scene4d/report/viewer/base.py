"""The base class of the map and clip viewers: the server, its controls, status text and the drawing thread."""

import contextlib
import io
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from html import escape
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from scene4d.report.colours import Colour
from scene4d.report.viewer.canvas import Canvas
from scene4d.report.viewer.labels import Viewpoint
from scene4d.report.viewer.server import get_server_url, start_server
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)

_NAVIGATION_HELP = "Drag to orbit, right-drag to pan, scroll to zoom. Zooming in shows more labels."


class Viewer(ABC):
    """A server and its page. A change of any control schedules `draw`; changes that queue up are drawn once."""

    def __init__(self, title: str, port: int | None, budget: int) -> None:
        self.server = start_server(port)
        self.gui = self.server.gui
        self.url = get_server_url(self.server)
        self.canvas = Canvas(self.server, budget)
        self.gui.set_panel_label(title)
        self._layer_checkboxes: dict[str, Any] = {}
        self._status_html: dict[str, str] = {}
        self._status_element = self.gui.add_html("", order=1e9)
        self._executor = ThreadPoolExecutor(1, "viewer")
        self._lock = threading.Lock()
        self._is_closed = False
        self._latest_redraw: Future[None] | None = None
        self.viewpoint: Viewpoint | None = None  # of the page that last moved its camera
        self.server.on_client_connect(self._follow_camera)

    @abstractmethod
    def draw(self) -> None:
        """Update the scene from the controls. Runs on the drawing thread."""

    def bind_control(self, control: Any) -> Any:
        """Redraw whenever the viser `control` changes, and return it."""
        control.on_update(lambda _: self.request_redraw())
        return control

    def add_layer_checkbox(self, name: str, is_checked: bool) -> None:
        """Add the checkbox that shows the layer `name`. A layer without one is always visible."""
        self._layer_checkboxes[name] = self.bind_control(self.gui.add_checkbox(name, is_checked))

    def is_layer_visible(self, name: str) -> bool:
        """Return whether the layer's checkbox is checked, or it has none."""
        return name not in self._layer_checkboxes or self._layer_checkboxes[name].value

    def update_layer(self, name: str, cache_key: object, draw: Callable[[], None]) -> None:
        """Call `Canvas.update_layer`. A `UserError` replaces the layer's status."""
        try:
            self.canvas.update_layer(name, self.is_layer_visible(name), cache_key, draw)
        except UserError as error:
            self.set_status(name, [str(error)])

    def set_status(self, name: str, lines: Iterable[str], legend: Iterable[tuple[str, Colour]] = ()) -> None:
        """Set the text shown while the layer `name` is visible. All of it is escaped."""
        elements = [f"<div>{escape(line)}</div>" for line in lines]
        for text, (red, green, blue) in legend:
            swatch = f'<span style="color: rgb({red}, {green}, {blue})">■</span>'
            elements.append(f'<span style="display: inline-block; min-width: 48%">{swatch} {escape(text)}</span>')
        self._status_html[name] = "".join(elements)

    def publish_status(self) -> None:
        """Send the status text of the visible layers to the page."""
        paragraphs = [
            f"<p>{html}</p>" for name, html in self._status_html.items() if html and self.is_layer_visible(name)
        ]
        paragraphs.append(f'<p style="opacity: .6">{_NAVIGATION_HELP}</p>')
        style = "padding: 0 .9em; font-size: 13px; overflow-wrap: anywhere"
        self._status_element.content = f'<div style="{style}">{"".join(paragraphs)}</div>'

    def request_redraw(self) -> Future[None] | None:
        """Schedule `draw` unless a call is already queued, and return the future of the latest call."""
        with self._lock:
            latest = self._latest_redraw
            is_queued = latest is not None and not latest.running() and not latest.done()
            if not is_queued and not self._is_closed:
                self._latest_redraw = self._executor.submit(self._redraw)
            return self._latest_redraw

    def serve_forever(self) -> None:
        """Print the address, block until Ctrl-C, and close."""
        with contextlib.closing(self), contextlib.suppress(KeyboardInterrupt):
            print(f"Viewer: {self.url}  (Ctrl-C ends it)", flush=True)
            while True:
                time.sleep(1)

    def close(self) -> None:
        """Stop the drawing thread and the server. Later calls do nothing."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
        self._executor.shutdown(cancel_futures=True)
        with contextlib.redirect_stdout(io.StringIO()):
            self.server.stop()

    def _follow_camera(self, client: Any) -> None:
        """Choose the labels again whenever the page's camera moves."""

        def store_viewpoint(camera: Any) -> None:
            view_from_camera = np.eye(4)
            view_from_camera[:3, :3] = Rotation.from_quat(np.roll(camera.wxyz, -1)).as_matrix()
            view_from_camera[:3, 3] = camera.position
            self.viewpoint = Viewpoint(view_from_camera, camera.fov, (camera.image_width, camera.image_height))
            self.request_redraw()

        client.camera.on_update(store_viewpoint)
        store_viewpoint(client.camera)

    def _redraw(self) -> None:
        try:
            self.set_status("error", [])
            self.draw()
        except Exception as error:  # nobody reads the future's exception
            self.set_status("error", [str(error)])
            if not isinstance(error, UserError):
                logger.exception("The viewer failed to draw.")
        self.publish_status()
