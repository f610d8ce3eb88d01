"""A viser server that only this machine, and only the viewer's own page, can connect to."""

import contextlib
import io
import socket
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from scene4d.report.viewer.client_patches import CLIENT_PATCHES
from scene4d.utils.errors import UserError, import_extra

if TYPE_CHECKING:
    from viser import ViserServer

HOST = "127.0.0.1"
DEFAULT_PORT = 8080
_LOOPBACK_HOSTNAMES = (HOST, "localhost", "::1")
_MAX_MESSAGES_PER_SEND = 4096  # viser's 128 could split one timestamp's updates over two frames
_POLICY_VIOLATION = 1008  # a WebSocket close code


def start_server(port: int | None) -> "ViserServer":
    """Serve on `port`. None takes `DEFAULT_PORT` or the next free one, and 0 takes any free port."""
    viser = import_extra("viser", "view")
    if port is not None:
        _validate_port(port)
    with contextlib.redirect_stdout(io.StringIO()):  # viser's banner
        server = viser.ViserServer(HOST, DEFAULT_PORT if port is None else port, verbose=False)
    server.request_share_url = lambda verbose=True: None  # a page can request a public tunnel even without the button
    server.gui.configure_theme(show_logo=False, show_share_button=False)
    server.gui.main_panel.dock_right()
    websocket_server = server._websock_server
    websocket_server.get_message_buffer().max_window_size = _MAX_MESSAGES_PER_SEND
    websocket_server.queue_message(viser._messages.RunJavascriptMessage(CLIENT_PATCHES))

    @websocket_server.on_client_connect
    async def reject_cross_origin_client(client: Any) -> None:
        """Browsers let any site open a WebSocket to loopback, and viser would send it the whole scene."""
        connection = websocket_server._live_connections[client.client_id]
        headers = connection.request.headers
        origin = urlsplit(headers.get("Origin", ""))
        if origin.hostname not in _LOOPBACK_HOSTNAMES or origin.netloc != headers.get("Host"):
            await connection.close(_POLICY_VIOLATION, "Open the viewer's own address.")

    return server


def get_server_url(server: "ViserServer") -> str:
    """Return the address to open in a browser."""
    return f"http://{HOST}:{server.get_port()}"


def _validate_port(port: int) -> None:
    """Check that `port` is free, because viser would silently take the next one."""
    if isinstance(port, bool) or not isinstance(port, int) or not 0 <= port <= 65535:
        raise UserError(f"port must be an integer from 0 to 65535, got {port!r}.")
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise UserError(f"Cannot serve on port {port}: {reason}. Choose another, or leave it out.") from None
