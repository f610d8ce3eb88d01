import sys

import pytest

from tests.support.fake_commands import FakeCommand


@pytest.fixture
def fake_command(monkeypatch):
    return FakeCommand(monkeypatch)


@pytest.fixture
def write_user_config(tmp_path, monkeypatch):
    """A function that writes one file of a `--config-dir`, and returns that directory."""
    monkeypatch.setattr(sys, "path", list(sys.path))  # --config-dir extends both import paths
    monkeypatch.setenv("PYTHONPATH", "")
    directory = tmp_path / "Zoë's configs, v2"

    def write_file(name, content):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode())
        return directory

    return write_file
