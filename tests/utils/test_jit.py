import importlib
import sys

import numba
import pytest

CALLEE = """
from scene4d.utils.jit import jit
OFFSET = 1
GAIN = 2

@jit(inline="always")
def scale_value(value):
    return GAIN * value
"""
CALLER = """
import jit_callee
from jit_callee import scale_value
from scene4d.utils.jit import jit

@jit
def compute_result(value):
    '''A docstring.'''
    return scale_value(value) + jit_callee.OFFSET
"""


@pytest.fixture
def run_checkout(tmp_path, monkeypatch):
    """Return a function that imports two modules from a new directory, and returns (result, cache hit count)."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def run_modules(callee=CALLEE, caller=CALLER, argument=10):
        directory = tmp_path / f"checkout_{len(list(tmp_path.iterdir()))}"
        directory.mkdir()
        (directory / "jit_callee.py").write_text(callee)
        (directory / "jit_caller.py").write_text(caller)
        monkeypatch.syspath_prepend(directory)
        try:
            function = importlib.import_module("jit_caller").compute_result
            return function(argument), function.stats.cache_hits.total()
        finally:
            del sys.modules["jit_caller"], sys.modules["jit_callee"]

    return run_modules


def test_edit_in_another_file_recompiles(run_checkout):
    assert run_checkout() == (21, 0)
    assert run_checkout(CALLEE.replace("GAIN = 2", "GAIN = 3")) == (31, 0)
    assert run_checkout(CALLEE.replace("OFFSET = 1", "OFFSET = 5")) == (25, 0)
    assert run_checkout(CALLEE.replace("GAIN * value", "GAIN + value")) == (13, 0)
    assert run_checkout() == (21, 1)


def test_unrelated_edit_and_other_directory_reuse_the_cache(run_checkout):
    assert run_checkout() == (21, 0)
    assert run_checkout("# A comment.\nUNUSED = 4\n" + CALLEE, CALLER.replace("A docstring", "Another")) == (21, 1)


def test_options_and_argument_types_are_part_of_the_key(run_checkout):
    assert run_checkout() == (21, 0)
    assert run_checkout(caller=CALLER.replace("@jit", "@jit(fastmath=True)")) == (21, 0)
    assert run_checkout(argument=0.25) == (1.5, 0)
