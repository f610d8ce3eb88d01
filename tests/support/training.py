"""The smallest training runs, and hooks into their steps."""

import torch

from scene4d.f4d.module import Foundation4DModule
from tests.support.commands import QUICK_TRAIN_OVERRIDES, load_last_checkpoint

MICRO_MODEL = [
    "model.image_size=[28,56]",
    "model.encoder_options={embed_dim:32,depth:2,num_heads:1,img_size:28}",
    "model.heads=1",
    "model.pose_width=32",
    "model.queries=24",
    "model.semantics=false",
]
# Three training scenes of one keyframe each, so an epoch has three windows. One validation window.
MICRO_OVERRIDES = [*QUICK_TRAIN_OVERRIDES, *MICRO_MODEL, "data.train_scenes=3", "data.val_scenes=1"]
SCRIPT_OVERRIDES = [override for override in MICRO_OVERRIDES if not override.startswith("trainer.")]
MICRO_TRAIN = ["train", *MICRO_OVERRIDES]


def call_before_training_step(monkeypatch, callback):
    """Call `callback(module, batch)` before each training step."""
    training_step = Foundation4DModule.training_step

    def wrapped_training_step(module, batch, batch_idx):
        callback(module, batch)
        return training_step(module, batch, batch_idx)

    monkeypatch.setattr(Foundation4DModule, "training_step", wrapped_training_step)


def assert_equal_weights(actual_run, expected_run):
    actual = load_last_checkpoint(actual_run)["state_dict"]
    expected = load_last_checkpoint(expected_run)["state_dict"]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def read_first_moments(run):
    """Return Adam's first moments as one vector. They are averaged gradients, so they do not magnify rounding."""
    states = load_last_checkpoint(run)["optimizer_states"][0]["state"]
    return torch.cat([states[index]["exp_avg"].flatten() for index in sorted(states)])
