"""`python -m scene4d.experiments.precompile`: fill numba's cache, so that no command has to compile on its first run.

numba compiles a function for the types that it is called with, so this maps a few generated frames in each mode.
"""

import io
import logging
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from scene4d.datamodules.generated.room import Room
from scene4d.datamodules.generated.street import Streets
from scene4d.experiments.config.composition import compose_jobs
from scene4d.experiments.launch.job import run_command
from scene4d.freeocc.semantics.superpixels import compute_superpixels
from scene4d.utils.processes import Report, start_workers

_LAP_FRAME_COUNT = 120
_MAPPED_FRAME_COUNT = 20
_IMAGE_WIDTH = 240


def precompile_tracking(directory: Path) -> None:
    """Run the readers, the input checks and the SLAM on a recording with lens distortion."""
    room = Room(0, _LAP_FRAME_COUNT, _IMAGE_WIDTH)
    recording = directory / "recording"
    for name in ("color", "depth", "pose"):
        (recording / name).mkdir(parents=True)
    for index in range(_MAPPED_FRAME_COUNT):
        frame = room[index]
        assert frame.depth is not None and frame.world_from_camera is not None
        Image.fromarray(frame.image).save(recording / f"color/{index}.png")
        Image.fromarray(np.rint(1000 * frame.depth).astype(np.uint16)).save(recording / f"depth/{index}.png")
        np.savetxt(recording / f"pose/{index}.txt", frame.world_from_camera)
    intrinsics = [*room.camera.intrinsics.tolist(), 0.01, 0, 0, 0, 0]
    for mode in ("rgbd", "mono"):
        _run_map(directory / mode, f"input={recording}", f"intrinsics={intrinsics}", "semantics=none", f"mode={mode}")


def precompile_mapping(directory: Path) -> None:
    """Run the generated scenes, and the mapper with semantics: on given poses, and on a lap that closes a loop."""
    Streets(train_scenes=1).load(0, [0], (28, 56))
    compute_superpixels(Room(0, 1, _IMAGE_WIDTH)[0].image, 100)
    _run_map(directory, "input=room", "slam=given", f"room.frames={_MAPPED_FRAME_COUNT}", "room.width=120")
    _run_map(directory / "lap", "input=room", f"room.frames={_LAP_FRAME_COUNT}", f"room.width={_IMAGE_WIDTH}")


def _run_map(output_directory: Path, *overrides: str) -> None:
    output_directory.mkdir(exist_ok=True)
    run_command(compose_jobs("map", [*overrides, "device=cpu"])[0].command_config, output_directory)


def _run_quietly(report: Report, function: Callable[[Path], None]) -> None:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    output = io.StringIO()
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(output), redirect_stderr(output):
        function(Path(directory))


def main() -> None:
    """Compile in two processes, since numba holds a lock while it compiles."""
    print("Compiling the loops that run on the CPU. This takes a minute or two, once.", flush=True)
    with start_workers(_run_quietly, [(precompile_tracking,), (precompile_mapping,)]) as reports:
        list(reports)


if __name__ == "__main__":
    main()
