import socket
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
import viser
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from scene4d.cli import main
from scene4d.freeocc.storage import save_map
from scene4d.report.viewer.maps import MapViewer
from tests.support.in_process import get_error_message
from tests.support.rooms import get_room_map


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("map")
    save_map(directory / "map.safetensors", get_room_map())
    return directory


def test_only_the_viewers_own_page_gets_the_scene(monkeypatch):
    monkeypatch.setattr("viser._viser.ViserTunnel", lambda *_: pytest.fail("a tunnel was opened"))
    options = {"subprotocols": [f"viser-v{viser.__version__}"], "proxy": None}
    with closing(MapViewer("private", port=0)) as viewer:
        assert viewer.server.get_host() == "127.0.0.1"
        assert viewer.server.request_share_url() is None
        url = viewer.url.replace("http", "ws")
        with connect(url, origin=viewer.url, **options) as connection:
            assert connection.recv(30)
        for origin in "https://elsewhere.example", "http://127.0.0.1:1", "null":
            with connect(url, origin=origin, **options) as connection, pytest.raises(ConnectionClosedError):
                connection.recv(30)


def test_missing_or_damaged_run_is_named(run_directory, tmp_path):
    assert "does not exist" in get_error_message("view", f"run={tmp_path}/none")
    assert "has nothing to view" in get_error_message("view", f"run={tmp_path}")
    for name in "map.safetensors", "clip.safetensors":
        (tmp_path / name).write_bytes((run_directory / "map.safetensors").read_bytes()[:999])
        assert "damaged" in get_error_message("view", f"run={tmp_path}")


def test_invalid_setting_or_missing_extra_is_named(run_directory, monkeypatch):
    command = "view", f"run={run_directory}"
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        port = occupied_socket.getsockname()[1]
        assert f"port {port}: Address already in use" in get_error_message(*command, f"port={port}")
    assert "65535, got 70000" in get_error_message(*command, "port=70000")
    assert "budget must be" in get_error_message(*command, "budget=0")
    monkeypatch.setitem(sys.modules, "viser", None)
    assert "[view]" in get_error_message(*command)


def test_live_map_is_served_until_ctrl_c_and_then_counts_as_finished(tmp_path, monkeypatch, capsys):
    def press_ctrl_c(seconds):
        assert (tmp_path / "report.html").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr("scene4d.report.viewer.base.time", SimpleNamespace(sleep=press_ctrl_c))

    main(["map", "input=room", "room.frames=3", "room.width=64", "slam=given", "view=0", f"out={tmp_path}"])

    assert capsys.readouterr().out.count("Viewer: http://127.0.0.1:") == 2
    assert (tmp_path / "done").exists()
