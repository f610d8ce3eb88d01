"""The smallest Foundation4D and batch that exercise every code path."""

import dataclasses
from functools import cache

import torch

from scene4d.datamodules.driving.augment import Augmentation
from scene4d.datamodules.driving.window_datasets import TrainingBatchDataset, WindowConfig
from scene4d.datamodules.generated.street import Streets
from scene4d.experiments.config.composition import compose_jobs
from scene4d.f4d.config import ModelConfig
from scene4d.f4d.losses.weights import LossWeights
from scene4d.f4d.model import Foundation4D
from scene4d.f4d.module import Foundation4DModule
from scene4d.f4d.stages import Stage
from scene4d.geometry.grids import VoxelGrid

ALL_TASKS = ("geo", "det", "occ", "gs")
SPEC = dataclasses.replace(
    Streets.spec,
    grid=VoxelGrid((-4.4, -3.6, -0.6), 0.4, (22, 18, 12)),  # the street's centre; not a multiple of the BEV stride
    attributes=("moving", "parked"),
    class_attributes=((0, 1), (0, 1), ()),
)

EXTENSIONS = {  # every architecture option that is not in the paper
    "encoder_taps": 1,
    "time_embedding": True,
    "matching_levels": 4,
    "depth_parametrisation": "ground",
    "image_skip": True,
    "image_queries": 10,
    "radial_heading": True,
    "ego_motion": True,
}


@cache
def get_config(*overrides):
    return compose_jobs("train", ["model.image_size=[28,56]", *overrides])[0].config


def make_model(tasks=ALL_TASKS, spec=SPEC, **changes):
    return Foundation4D(ModelConfig.from_dict(get_config()["model"] | changes), spec, tasks)


def make_module(model, stage="joint", learned=False, **weights):
    stage = Stage(**get_config(f"stage={stage}")["stage"])
    return Foundation4DModule(
        model, None, stage, LossWeights(**{"lpips": 0} | weights), learn_task_weights=learned
    ).train()


def make_batch(length=2, size=1, lens="pinhole", image_size=(28, 56)):
    settings = WindowConfig(image_size, length, hold_out=True)
    source = Streets("train", train_scenes=4, frames=max(length + 4, 12), lens=lens)
    sample = TrainingBatchDataset([(source, 1.0)], settings, size, Augmentation(0, 0))[0]
    sample.occupancy = sample.occupancy[:, :, 53:75, 55:73]
    sample.boxes.attribute = torch.where(sample.boxes.label == 0, 1, -1)
    return sample
