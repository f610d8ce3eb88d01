"""Time scene4d's commands as whole processes, from start to exit, optionally beside another checkout.

    python -m benchmarks.commands [ROW ...] [--baseline DIR] [--model NAME] [--set KEY=VALUE ...]

The driving rows use generated JPEGs and random weights. Without a GPU they take `model=tiny`. The rows `forward`,
`training`, `rasteriser` and `freeocc` print the output of each checkout's own benchmark. `freeocc`, `map` and
`first_map` need SCENE4D_TEST_DATA. The exit status is 1 if a command fails.
"""

import argparse
import itertools
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import cached_property, partial
from pathlib import Path

from benchmarks.drives import write_drive, write_random_checkpoint
from benchmarks.kernels.case import HAS_GPU
from benchmarks.processes import run_python

CHECKOUT = Path(__file__).parents[1]
NUSCENES_IMAGE_SIZE = (900, 1600)
KITTI_IMAGE_SIZE = (196, 616)
_EVAL_CLIP_COUNT = 5
_EVAL_KEYFRAME_COUNT = 40  # of a nuScenes scene
_CAUSAL_FRAME_COUNT = 400


class Workspace:
    """The inputs, each written when a row first needs it, and the run directories."""

    def __init__(self, directory, model_name, overrides):
        self.directory = directory
        self.model_name = model_name
        self.overrides = overrides
        self._run_indices = itertools.count()

    @cached_property
    def checkpoint(self):
        return write_random_checkpoint(self.directory / "model.ckpt", self.model_name, _EVAL_KEYFRAME_COUNT)

    @cached_property
    def small_checkpoint(self):
        return write_random_checkpoint(self.directory / "small.ckpt", "small" if HAS_GPU else "tiny", 4)

    def get_drive_overrides(self, clip_count, frame_count, image_size):
        root = self.directory / f"drive_{clip_count}_{frame_count}_{image_size[0]}"
        if not root.exists():
            write_drive(root, clip_count, frame_count, image_size)
        return "data=folder", f"data.root={root}", "data.split=val"

    def run_command(self, checkout, *arguments, **variables):
        """Return the result of `scene4d ARGUMENTS`, and its run directory. Earlier runs are deleted."""
        shutil.rmtree(self.directory / "runs", ignore_errors=True)
        run_directory = self.directory / "runs" / str(next(self._run_indices))
        command = ["-m", "scene4d", *arguments, *self.overrides, f"out={run_directory}"]
        return run_python(checkout, command, self.directory, **variables), run_directory


def describe_time(result):
    return f"{result.seconds:.1f} s ({result.cpu_seconds:.1f} s of CPU time)"


def get_recording(name):
    return Path(os.environ["SCENE4D_TEST_DATA"], "indoor", name).resolve()


def run_predict(checkout, workspace, frame_count, **variables):
    """Describe a run by its duration, and by when its windows reached the disk."""
    data = workspace.get_drive_overrides(1, frame_count, KITTI_IMAGE_SIZE)
    result, directory = workspace.run_command(
        checkout, "predict", f"checkpoint={workspace.checkpoint}", *data, **variables
    )
    files = [path.stat() for path in sorted(directory.glob("windows/*/*.safetensors"))]
    times = [file.st_mtime - result.start_time for file in files]
    interval = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
    return (
        f"{describe_time(result)}; first window after {times[0]:.1f} s, each further one {interval:.2f} s, "
        f"then {result.seconds - times[-1]:.1f} s to the end; {files[0].st_size / 1e6:.1f} MB for the first window"
    )


def time_predict(checkout, workspace):
    """Two windows, with empty compilation caches and then with those of the first run."""
    with tempfile.TemporaryDirectory(dir=workspace.directory) as cache:
        variables = {"TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor", "TRITON_CACHE_DIR": f"{cache}/triton"}
        return "\n".join(f"{name}: {run_predict(checkout, workspace, 91, **variables)}" for name in ("cold", "warm"))


def time_windows(checkout, workspace):
    """Six windows. Compare the interval with the row `forward`."""
    return run_predict(checkout, workspace, 48 + 5 * 43)


def time_eval(checkout, workspace):
    """The GPU's utilisation is that of the second half of the time in which it works, which is after compiling."""
    data = workspace.get_drive_overrides(_EVAL_CLIP_COUNT, _EVAL_KEYFRAME_COUNT, NUSCENES_IMAGE_SIZE)
    result, _ = workspace.run_command(checkout, "eval", f"checkpoint={workspace.checkpoint}", *data)
    peak_bytes = max(sample.memory_bytes for sample in result.samples)
    description = f"{describe_time(result)}; {peak_bytes / 1e9:.1f} GB of host memory"
    busy_indices = [index for index, sample in enumerate(result.samples) if (sample.gpu_percent or 0) > 50]
    if not busy_indices:
        return description
    steady_samples = result.samples[busy_indices[len(busy_indices) // 2] : busy_indices[-1] + 1]
    return f"{description}; GPU busy {statistics.mean(sample.gpu_percent or 0 for sample in steady_samples):.0f}%"


def time_causal(checkout, workspace):
    """The rate from the first stored window to the last, for the training's window length and for the default."""
    if not (checkout / "scene4d/f4d/causal.py").exists():
        return "has no causal mode"
    frame_count = _CAUSAL_FRAME_COUNT if HAS_GPU else 65
    data = workspace.get_drive_overrides(1, frame_count, KITTI_IMAGE_SIZE)
    lines = []
    for window_length in (4, 48):
        settings = f"checkpoint={workspace.small_checkpoint}", "causal=true", f"window={window_length}", "export=[]"
        result, directory = workspace.run_command(checkout, "predict", *settings, *data)
        times = sorted(path.stat().st_mtime for path in directory.glob("windows/*/*.safetensors"))
        rate = frame_count * (1 - 1 / len(times)) / (times[-1] - times[0])
        lines.append(f"window={window_length}: {describe_time(result)}; {rate:.1f} timestamps a second")
    return "\n".join(lines)


def time_map(checkout, workspace):
    """`hololens` with its poses, on two cores. The faster of two runs has no compilation."""
    arguments = "map", f"input={get_recording('hololens')}", "slam=given", "device=cpu"
    all_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(all_cores)[:2])
    try:
        results = [workspace.run_command(checkout, *arguments)[0] for _ in range(2)]
    finally:
        os.sched_setaffinity(0, all_cores)
    return describe_time(min(results, key=lambda result: result.seconds))


def time_after_installation(commands, checkout, workspace):
    """Run `commands` with numba's cache as `make install` leaves it."""
    lines = []
    with tempfile.TemporaryDirectory(dir=workspace.directory) as cache:
        if (checkout / "scene4d/experiments/precompile.py").exists():
            result = run_python(checkout, ["-m", "scene4d.experiments.precompile"], NUMBA_CACHE_DIR=cache)
            lines.append(f"precompiling: {describe_time(result)}")
        for command in commands():
            result, _ = workspace.run_command(checkout, *command, NUMBA_CACHE_DIR=cache)
            lines.append(f"{command[0]}: {describe_time(result)}")
    return "\n".join(lines)


def list_first_map_commands():
    return [("map", f"input={get_recording('rgbd_dataset_freiburg1_rpy')}", "semantics=none")] * 2


def list_demo_commands():
    return [("train", "experiment=demo"), ("map", "input=room")]


def run_benchmark(command, checkout, workspace):
    """Run one of the checkout's own benchmarks."""
    model_options = "" if workspace.model_name == "paper" else f"--set model={workspace.model_name}"
    command = command.replace("{model}", model_options)
    arguments = [re.sub(r"\{(.*)\}", lambda match: str(get_recording(match[1])), word) for word in command.split()]
    result = run_python(checkout, ["-m", f"benchmarks.{arguments[0]}", *arguments[1:]])
    return f"{describe_time(result)}\n{result.output.rstrip()}"


ROWS = {
    "predict": time_predict,
    "windows": time_windows,
    "eval": time_eval,
    "forward": partial(run_benchmark, "foundation4d --forward 48 --modes default fp8 {model}"),
    "training": partial(run_benchmark, "foundation4d --stages short {model}"),
    "causal": time_causal,
    "rasteriser": partial(run_benchmark, "kernel_speed render"),
    "freeocc": partial(run_benchmark, "mapping speed {rgbd_dataset_freiburg1_rpy}"),
    "map": time_map,
    "first_map": partial(time_after_installation, list_first_map_commands),
    "demo": partial(time_after_installation, list_demo_commands),
}
_ROWS_WITH_RECORDINGS = ("freeocc", "map", "first_map")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="another checkout, run in this environment")
    parser.add_argument("--model", default="paper" if HAS_GPU else "tiny")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="further overrides of each command")
    options = parser.parse_args()
    if unknown_rows := set(options.rows) - set(ROWS):
        parser.error(f"unknown row '{min(unknown_rows)}'; choose from {', '.join(ROWS)}")
    if options.baseline and not (options.baseline / "scene4d").is_dir():
        parser.error(f"--baseline {options.baseline} is not a checkout of scene4d")
    checkouts = {"this checkout": CHECKOUT} | ({"baseline": options.baseline.resolve()} if options.baseline else {})
    has_failed = False
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(Path(directory), options.model, options.set)
        for row, (name, checkout) in itertools.product(options.rows or ROWS, checkouts.items()):
            if row in _ROWS_WITH_RECORDINGS and "SCENE4D_TEST_DATA" not in os.environ:
                description = "skipped: SCENE4D_TEST_DATA is not set"
            else:
                try:
                    description = ROWS[row](checkout, workspace)
                except subprocess.CalledProcessError as error:
                    description = f"FAILED with status {error.returncode}\n{error.output[-3000:]}"
                    has_failed = True
            print(f"{row}, {name}: " + description.replace("\n", "\n    "), flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
