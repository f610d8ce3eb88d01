import gc
import os
import signal
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from hypothesis import settings

_DOWNLOAD_ATTEMPTS = 6

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# A shell's background job, or nohup, ignores these signals. Commands would inherit that, but tests send them.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # otherwise each full collection scans the two million objects that the imports have made


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def real_data():
    """The directory of real recordings. Without it, a test that needs it is skipped, or fails in CI."""
    directory = os.environ.get("SCENE4D_TEST_DATA")
    if directory and Path(directory).is_dir():
        return Path(directory).resolve()
    (pytest.fail if os.environ.get("CI") else pytest.skip)("set SCENE4D_TEST_DATA to the directory of real recordings")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep dataset indexes out of the user's cache, while pretrained weights stay shared."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(user_cache / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def fetch_model():
    """Return a function that downloads a published model once and returns its directory."""

    @cache
    def fetch(name, with_weights=True):
        patterns = ["*.json", "*.model", *(["model.safetensors"] if with_weights else [])]
        for _ in range(_DOWNLOAD_ATTEMPTS - 1):
            with suppress(Exception):  # a request can fail transiently, with any error of the HTTP client
                return snapshot_download(name, allow_patterns=patterns)
        return snapshot_download(name, allow_patterns=patterns)

    return fetch
