"""Untrained checkpoints, and `scene4d predict` on a few short clips."""

import torch

from scene4d.f4d import checkpoints
from scene4d.f4d.model import Foundation4D
from tests.support import models
from tests.support.in_process import run_command

TWO_STREETS = ("data.val_scenes=2", "data.frames=6")


def write_checkpoint(path, tasks=models.ALL_TASKS, training_data=None, seed=0):
    model = Foundation4D(models.make_model(("det",)).architecture, models.SPEC, tasks, seed=seed)
    weights = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    metadata = checkpoints.make_checkpoint_metadata(model, 2, training_data)
    torch.save({checkpoints.METADATA_KEY: metadata, "state_dict": weights}, path)
    return path


def run_predict(checkpoint, output_directory, *overrides, data=TWO_STREETS):
    """Return the content of `metrics.json`."""
    settings = f"checkpoint={checkpoint}", "window=4", "overlap=2", "device=cpu"
    return run_command("predict", *settings, *data, *overrides, out=output_directory)
