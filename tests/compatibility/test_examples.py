"""Every Python example in the manual runs, and so does every example of ccd6fef's manual.

An example runs alone, in a directory that holds the files of `example_directory`. A fragment that shows one call gets
that call's arguments from `FRAGMENT_INPUTS`.
"""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import scene4d.kernels
from scene4d.datamodules.generated.street import Streets
from scene4d.geometry.cameras import Camera
from scene4d.io.trajectory import read_trajectory
from tests.compatibility import commands

REPOSITORY = commands.DIRECTORY.parents[1]
RELEASED_EXAMPLES = commands.DIRECTORY / "released_examples.txt"
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md")), RELEASED_EXAMPLES]


def find_examples():
    """Return each distinct example's code with the name of the first page that shows it."""
    examples = {}
    for page in PAGES:
        blocks = re.findall(r"^```(?:python|py)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
        for index, code in enumerate(blocks):
            examples.setdefault(code, f"{page.stem}-{index}")
    return examples


def make_gaussian_inputs():
    count = 20
    return {
        "means": torch.rand(count, 3) + torch.tensor([-0.5, -0.5, 2]),
        "quaternions": torch.randn(count, 4),
        "scales": torch.full((count, 3), 0.2),
        "covariances": 0.1 * torch.eye(3).expand(count, 3, 3),
        "opacities": torch.full((count,), 0.8),
        "colours": torch.rand(count, 3),
        "normals": torch.randn(count, 3),
        "features": torch.randn(count, 4),
        "table": torch.randn(5, 4),
        "rows": torch.arange(count) % 5,
        "grid": Streets.spec.grid,
        "camera": Camera.pinhole(16, 16, 7.5, 7.5, 16, 16),
        "camera_from_world": torch.eye(4)[None],
        "image": torch.rand(16, 16, 3),
        "depth": torch.full((16, 16), 2.5),
    }


def make_attention_inputs():
    weights = {name: torch.randn(16) for name in ("q_weight", "q_bias", "k_weight", "k_bias")}
    return weights | {"qkv": torch.randn(1, 2, 2, 4, 3, 2, 16), "positions": torch.randint(3, (4, 2))}


def make_sampling_inputs():
    return {
        "features": torch.randn(1, 2, 4, 4, 2, 8),
        "camera": torch.randint(2, (1, 3, 2, 4)),
        "where": torch.rand(1, 3, 2, 4, 2),
        "weights": torch.rand(1, 3, 2, 4),
    }


FRAGMENT_INPUTS = {
    "rope_attention(": make_attention_inputs,
    "fp8_linear(": lambda: {"inputs": torch.randn(4, 16), "weight": torch.randn(16, 16), "bias": torch.randn(16)},
    "resize_features(": lambda: {"features": torch.randn(1, 4, 3, 3), "height": 6, "width": 8},
    "gaussians_to_voxels(": make_gaussian_inputs,
    "render_gaussians(": make_gaussian_inputs,
    "fit_gaussians(": make_gaussian_inputs,
    "sample_cameras(": make_sampling_inputs,
    "DepthMetric(": lambda: {"clip": 0, "predicted": torch.rand(4, 4) + 1, "truth": torch.rand(4, 4) + 1},
}
EXAMPLES = find_examples()


@pytest.fixture
def example_directory(fixtures):
    """`RUN` is a training run and a predicted clip, `office` an RGB-D recording, and `office_map` its map.

    Tiny random networks stand in for the default pretrained ones: a directory takes precedence over a model name.
    """
    shutil.copytree("prediction", "RUN")
    Path("RUN/checkpoints").mkdir()
    shutil.copy("every_head.ckpt", "RUN/checkpoints/last.ckpt")
    shutil.copytree("open_vocabulary_map", "office_map")
    shutil.copytree("models/siglip", "google/siglip2-base-patch16-224")
    shutil.copytree("models/dino", "timm/vit_small_patch14_reg4_dinov2.lvd142m")
    return fixtures


@pytest.fixture
def released_config_directory(fixtures):
    """The files whose first comment names them as `mine/<path>`."""
    pattern = r"```\w+\n((?:# @package \w+\n)?# (mine/\S+)\n.*?)```"
    for content, name in re.findall(pattern, RELEASED_EXAMPLES.read_text(encoding="utf-8"), re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content, encoding="utf-8")
    yield fixtures / "mine"
    for name in ("dashcam", "speedometer", "odometry"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("code", EXAMPLES, ids=EXAMPLES.values())
def test_example_runs_and_gives_finite_tensors(example_directory, code):
    torch.manual_seed(0)
    namespace = {"__name__": "__main__"}
    for call, make_inputs in FRAGMENT_INPUTS.items():
        if call in code:
            namespace |= {name: getattr(scene4d.kernels, name) for name in scene4d.kernels.__all__} | make_inputs()

    exec(compile(code, EXAMPLES[code], "exec"), namespace)

    for name, value in namespace.items():
        assert not isinstance(value, torch.Tensor) or value.isfinite().all(), name


def test_released_dataset_and_head_train(released_config_directory):
    clip = Path("dashcam/val/drive")
    clip.mkdir(parents=True)
    for index, path in enumerate(sorted(Path("rig/val/drive/images/front").iterdir())):
        with Image.open(path) as image:
            image.save(clip / f"{index:06d}.jpg")
    _, poses = read_trajectory(Path("rig/val/drive/poses.txt"))
    np.savetxt(clip / "poses.txt", np.asarray(poses)[5::10, :3].reshape(-1, 12)[:5])
    overrides = "data=dashcam", "data.root=dashcam", "data.split=val", "experiment=speed", "stage.window=2"

    commands.run_command(
        *commands.TRAIN, "--config-dir", released_config_directory, *overrides, "trainer.max_steps=1", "out=run"
    )

    assert commands.read_metrics("run")["speed/error"] > 0


def test_released_slam_back_end_maps(released_config_directory):
    for path in Path("office").glob("*/[0-9]*.*"):
        if int(path.stem) > 1:
            path.unlink()
    np.savetxt("odometry.txt", [[2, 2, 0], [2.5, 2, np.pi / 2]])
    overrides = "input=office", "slam=odometry", "slam.odometry_file=odometry.txt", "semantics=none"

    commands.run_command("map", "--config-dir", released_config_directory, *overrides, "out=run")

    _, poses = read_trajectory(Path("run/trajectory.txt"))
    np.testing.assert_allclose(poses[1][:3, 2:], [[0, 2.5], [1, 2], [0, 1]], atol=1e-6)
