"""The command lines that wrote the fixtures, and that the tests run again. Paths are relative to the fixture root."""

import csv
import json
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torchvision

import scene4d.metrics.rendering
from scene4d.cli import main

DIRECTORY = Path(__file__).parent
ARCHIVE = DIRECTORY / "ccd6fef.tar.xz"

MODEL = [
    "model.image_size=[28,56]",
    "model.encoder_options={embed_dim:32,depth:1,num_heads:1,img_size:28}",
    "model.heads=1",
    "model.pose_width=32",
    "model.queries=24",
]
TRAINER = ["trainer.accelerator=cpu", "trainer.log_every_n_steps=1", "trainer.enable_progress_bar=false"]
SMALL_STREET = ["--config-dir", str(DIRECTORY / "user_config"), "data=small_street"]
STREET = ["data.val_scenes=1", "data.frames=4"]
RIG = ["data=folder", "data.root=rig", "data.split=val"]
TRAIN = ["train", *MODEL, *TRAINER, "seed=0"]
TRAIN_WITHOUT_CHECKPOINT = [*TRAIN, "trainer.enable_checkpointing=false"]

LOSS_CURVES = {
    "every_head": [
        *TRAIN_WITHOUT_CHECKPOINT,
        *SMALL_STREET,
        "tasks=all",
        "model.image_size=[56,56]",
        "loss.lpips=0.2",
        "stage.window=2",
        "trainer.max_steps=5",
    ],
    "ablations": [
        *TRAIN_WITHOUT_CHECKPOINT,
        *SMALL_STREET,
        "tasks=geo_det_occ",
        "data.lens=ftheta",
        "model.cross_attention=global",
        "model.pose_layout=per_image",
        "model.lifting=lss",
        "model.deformable=false",
        "loss.metric_scale=false",
        "learn_task_weights=true",
        "loader.global_batch=2",
        "stage.window=3",
        "trainer.max_steps=3",
    ],
    "stages": [
        *TRAIN_WITHOUT_CHECKPOINT,
        *SMALL_STREET,
        "tasks=all",
        "stage=all",
        *(f"stage.{name}.window=2" for name in ("short", "long", "gaussians", "joint")),
        *(f"stage.{name}.steps=2" for name in ("short", "long", "gaussians", "joint")),
    ],
    "labelled_rig": [
        *TRAIN_WITHOUT_CHECKPOINT,
        *RIG,
        "data.labels_dir=labels",
        "tasks=geo_det_occ",
        "stage.window=2",
        "trainer.max_steps=2",
    ],
}
HALF_TRAINED = [*TRAIN, *STREET, "tasks=det", "stage.window=2", "trainer.max_steps=4"]
SWEEP = ["train", "-m", *MODEL, *TRAINER, *STREET, "stage.window=2", "trainer.max_steps=1"]
SWEEP += ["trainer.enable_checkpointing=false"]
EVALUATE = ["eval", *SMALL_STREET, "checkpoint=every_head.ckpt", "trainer.accelerator=cpu"]
PREDICT = ["predict", *SMALL_STREET, "checkpoint=every_head.ckpt", "device=cpu", "window=5", "overlap=2"]
PREDICT += ["tracker.min_score=0"]
LABEL = ["label", *RIG, "segmenter=null", "size=[28,56]", "checks=0"]
LABEL += ["grid={origin:[-8.0,-8.0,-1.0],voxel_size:0.4,shape:[40,40,8]}"]
MAP = ["map", "input=office", "slam=given", "device=cpu", "mapper.spacing=0.08", "mapper.pixels=3072"]
CLOSED_SET_MAP = [*MAP, "semantics=labels", "semantics.labels_dir=office/labels"]
OPEN_VOCABULARY_MAP = [*MAP, "semantics=default", "semantics.model=models/siglip", "semantics.dino=models/dino"]
OPEN_VOCABULARY_MAP += ["semantics.segments=20"]


def run_command(*arguments):
    """Run `scene4d` in this process and require exit status 0."""
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as exit_request:
        if exit_request.code:
            raise


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_metrics(run_directory):
    return read_json(Path(run_directory, "metrics.json"))["metrics"]


def read_loss_curves(run_directory):
    """Return each loss term, the gradient norm and the learning rate in step order, over every start of the run."""
    curves = {}
    for path in sorted(Path(run_directory, "logs").glob("version_*/metrics.csv")):
        for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines()):
            for name, value in row.items():
                if value and (name.startswith("loss/") or name in ("train/gradient_norm", "train/learning_rate")):
                    curves.setdefault(name, []).append(float(value))
    return curves


@contextmanager
def use_seeded_vgg():
    """Give LPIPS a seeded random VGG-16, so that its term is in the curve without a download."""

    def build_vgg(**_):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
        return SimpleNamespace(features=features)

    def clear_network_cache():
        for value in vars(scene4d.metrics.rendering).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()

    clear_network_cache()
    try:
        with mock.patch("torchvision.models.vgg16", build_vgg):
            yield
    finally:
        clear_network_cache()
