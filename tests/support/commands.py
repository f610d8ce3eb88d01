"""Running `scene4d` as a child process, and reading the files of its run."""

import csv
import json
import os
import signal
import subprocess
import sys
import time

import torch

SCENE4D_COMMAND = [sys.executable, "-m", "scene4d"]
QUICK_TRAIN_OVERRIDES = [
    "model.image_size=[28,56]",
    "stage.window=2",
    "data.val_scenes=3",  # one validation window each, so that two ranks get unequal counts
    "data.frames=2",
    "trainer.accelerator=cpu",
    "trainer.log_every_n_steps=1",
    "trainer.enable_progress_bar=false",
]
_EXIT_TIMEOUT_S = 240


def start_process(*arguments, **options):
    """Start a single-threaded process in its own session, with stdout and stderr on one pipe."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    return subprocess.Popen(
        [str(argument) for argument in arguments],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )


def wait_for_exit(process, status=0):
    """Assert that `process` exits with `status`, and return its output."""
    try:
        output = process.communicate(timeout=_EXIT_TIMEOUT_S)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    assert process.returncode == status, output
    return output


def wait_until(condition, process):
    """Poll `condition` until it holds, and fail with the output of `process` if that exits first."""
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)


def load_last_checkpoint(run_directory):
    return torch.load(run_directory / "checkpoints" / "last.ckpt", weights_only=True)


def read_metrics(run_directory):
    """Return the content of `metrics.json`, with its `metrics` and its `protocol`."""
    return json.loads((run_directory / "metrics.json").read_text())


def read_logged_values(run_directory, name, start=0):
    """Return the CSV logger's column `name` by step. `start` counts the times that the run was resumed."""
    path = run_directory / "logs" / f"version_{start}" / "metrics.csv"
    rows = csv.DictReader(path.read_text().splitlines()) if path.exists() else []
    return {int(row["step"]): float(row[name]) for row in rows if row.get(name) and row.get("step")}
