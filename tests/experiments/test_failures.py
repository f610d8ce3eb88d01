"""A limit, a full disk, exhausted memory or a truncated file gives a one-line error, and saved files stay intact."""

import resource
from contextlib import contextmanager

import cv2
import numpy as np
import pytest
import torch

from scene4d.experiments.console import handle_user_errors
from scene4d.f4d.checkpoints import read_checkpoint
from scene4d.f4d.module import Foundation4DModule
from scene4d.freeocc import Mapper
from scene4d.freeocc.mapping import scene_map
from scene4d.freeocc.projection import projector
from scene4d.freeocc.storage import load_map
from tests.support.commands import QUICK_TRAIN_OVERRIDES
from tests.support.in_process import get_error_message, run_command
from tests.support.rooms import get_small_room, write_sequence

TRAIN_ARGUMENTS = (
    "train",
    *QUICK_TRAIN_OVERRIDES,
    "data.val_scenes=1",
    "trainer.max_steps=3",
    "checkpoint_every=1",
    "loader.workers=0",
)
UNADDRESSABLE_BYTES = 2**47


@pytest.fixture(scope="module")
def map_arguments(tmp_path_factory):
    """The command that maps five frames of a generated room."""
    sequence = write_sequence(tmp_path_factory.mktemp("sequence"), [get_small_room()[index] for index in range(5)])
    return "map", f"input={sequence}", "slam=given", "semantics=none", "mapper.update.steps=0", "device=cpu"


@contextmanager
def limit_file_size(byte_count):
    """Make the kernel fail any write beyond `byte_count`, as on a full disk."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def inject_failure(monkeypatch, cls, method_name, failing_call, fail):
    """Call `fail` before the `failing_call`-th call of a method, counted from 1."""
    original_method = getattr(cls, method_name)
    call_count = 0

    def call_method(*arguments, **keywords):
        nonlocal call_count
        call_count += 1
        if call_count == failing_call:
            fail()
        return original_method(*arguments, **keywords)

    monkeypatch.setattr(cls, method_name, call_method)


def exhaust_cpu_memory():
    torch.empty(UNADDRESSABLE_BYTES, dtype=torch.uint8)


def raise_cuda_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: bytearray(UNADDRESSABLE_BYTES),
        lambda: np.zeros(UNADDRESSABLE_BYTES, np.uint8),
        lambda: cv2.resize(np.zeros((1, 1)), (2**22, 2**22)),
        exhaust_cpu_memory,
        raise_cuda_out_of_memory,
    ],
)
def test_out_of_memory_error_of_each_library_is_recognised(allocate):
    expected = r"^error: Out of memory \(.+\)\..* Raise mapper.spacing"
    with pytest.raises(SystemExit, match=expected), handle_user_errors("map"):
        allocate()


@pytest.mark.parametrize("missing", ["compiler", "headers"])
def test_missing_build_requirement_of_triton_is_named(tmp_path, monkeypatch, missing):
    build = pytest.importorskip("triton.runtime.build")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    if missing == "compiler":
        monkeypatch.setenv("PATH", "")
        monkeypatch.delenv("CC", raising=False)
        find_compiler = getattr(build, "_find_compiler", None)  # cached in some releases of Triton
        if hasattr(find_compiler, "cache_clear"):
            find_compiler.cache_clear()
    with pytest.raises(SystemExit, match="gcc python3-dev"), handle_user_errors():
        build.compile_module_from_src("#include <absent/Python.h>", "cuda_utils")


def test_other_errors_keep_their_traceback():
    with pytest.raises(RuntimeError, match="shape"), handle_user_errors("map"):
        torch.zeros(2).view(3)


@pytest.mark.gpu
def test_exhausted_gpu_memory_keeps_partial_map(map_arguments, tmp_path, monkeypatch):
    inject_failure(
        monkeypatch, Mapper, "add", 3, lambda: torch.empty(UNADDRESSABLE_BYTES, dtype=torch.uint8, device="cuda")
    )
    assert "Out of memory (CUDA out of memory" in get_error_message(*map_arguments, f"out={tmp_path}")
    assert len(load_map(tmp_path).keyframes) == 2


def test_mapping_survives_exhausted_memory_and_then_full_disk(map_arguments, tmp_path, monkeypatch):
    out = tmp_path / "run"
    inject_failure(monkeypatch, Mapper, "add", 3, exhaust_cpu_memory)
    assert "Out of memory" in get_error_message(*map_arguments, f"out={out}")
    assert len(load_map(out).keyframes) == 2
    assert not (out / "gaussians.ply").exists()

    saved_files = {path.name: path.read_bytes() for path in out.iterdir()}
    with limit_file_size(len(saved_files["map.safetensors"])):
        assert f"no space on the disk for {out}/map.safetensors" in get_error_message(*map_arguments, f"out={out}")
    assert {path.name for path in out.iterdir()} == saved_files.keys()
    assert (out / "map.safetensors").read_bytes() == saved_files["map.safetensors"]
    assert run_command(*map_arguments, out=out)["metrics"]["map/keyframes"] == 5

    truncated_path = tmp_path / "truncated_map.safetensors"
    truncated_path.write_bytes(saved_files["map.safetensors"][:-1])
    for arguments in (("query", "text=sofa"), ("nav2",), map_arguments):
        message = get_error_message(*arguments, f"map={truncated_path}", f"out={tmp_path / arguments[0]}")
        assert f"{truncated_path} is damaged or cut short" in message


def test_training_survives_exhausted_memory_and_then_full_disk(tmp_path, monkeypatch):
    out = tmp_path / "run"
    checkpoint_path = out / "checkpoints/last.ckpt"
    inject_failure(monkeypatch, Foundation4DModule, "training_step", 2, raise_cuda_out_of_memory)
    assert "model.recompute=true" in get_error_message(*TRAIN_ARGUMENTS, f"out={out}")

    saved_checkpoint = checkpoint_path.read_bytes()
    with limit_file_size(len(saved_checkpoint) // 2):
        assert f"no space on the disk for {checkpoint_path}" in get_error_message(*TRAIN_ARGUMENTS, f"out={out}")
    assert [path.read_bytes() for path in checkpoint_path.parent.iterdir()] == [saved_checkpoint]
    assert read_checkpoint(out).tasks == ("geo",)

    truncated_checkpoint = saved_checkpoint[: len(saved_checkpoint) // 2]
    checkpoint_path.write_bytes(truncated_checkpoint)
    assert "last.ckpt is truncated" in get_error_message(*TRAIN_ARGUMENTS, f"out={out}")
    assert "last.ckpt is truncated" in get_error_message("eval", f"checkpoint={out}", f"out={tmp_path / 'eval'}")
    assert checkpoint_path.read_bytes() == truncated_checkpoint


def test_map_is_saved_when_it_reaches_gaussian_limit(map_arguments, tmp_path, monkeypatch):
    monkeypatch.setattr(scene_map, "MAX_GAUSSIANS", 30_000)
    assert "Raise mapper.spacing" in get_error_message(*map_arguments, f"out={tmp_path}")
    assert 10_000 < len(load_map(tmp_path).gaussians) <= 30_000


def test_grid_beyond_voxel_limit_is_refused_at_its_frame(map_arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(projector, "MAX_VOXELS", 80_000)
    message = get_error_message(*map_arguments, f"out={tmp_path}")
    assert "At frame" in message
    assert "larger voxel_size" in message
    assert "The map so far" in capsys.readouterr().err
    assert load_map(tmp_path).keyframes
