import pytest

from scene4d.utils.devices import resolve_device
from scene4d.utils.errors import UserError, import_extra


def test_pip_is_suggested_only_for_a_missing_module(tmp_path, monkeypatch):
    (tmp_path / "unloadable.py").write_text("raise ImportError('libusb-1.0.so.0: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=r'pip install ".\[view\]"'):
        import_extra("not_installed", "view")
    with pytest.raises(UserError, match=r"^unloadable is installed, but cannot be loaded: libusb"):
        import_extra("unloadable", "realsense")


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "hpu"])
def test_unusable_device_is_named(device):
    with pytest.raises(UserError, match=f"{device}'? cannot be used"):
        resolve_device(device)
