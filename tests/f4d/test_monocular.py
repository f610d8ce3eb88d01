import numpy as np
import pytest
import torch

from scene4d.experiments.config.composition import compose_jobs
from scene4d.experiments.indoor.factory import build_slam
from scene4d.f4d import monocular
from scene4d.f4d.checkpoints import METADATA_KEY, make_checkpoint_metadata
from scene4d.f4d.monocular import MonocularPredictor
from scene4d.freeocc.slam.feed_forward import FeedForwardSlam
from tests.support.models import make_model
from tests.support.slam import get_room_lap, run_slam


@pytest.fixture(scope="module")
def checkpoint_path(tmp_path_factory):
    network = make_model(("geo",))
    state_dict = {f"model.{name}": tensor for name, tensor in network.state_dict().items()}
    path = tmp_path_factory.mktemp("checkpoint") / "geo.ckpt"
    torch.save({METADATA_KEY: make_checkpoint_metadata(network, 4), "state_dict": state_dict}, path)
    return path


def test_checkpoint_gives_keyframes_with_rigid_poses_and_full_resolution_depth(checkpoint_path):
    slam = FeedForwardSlam(MonocularPredictor(checkpoint_path), "mono", window=4, flow=0)

    keyframes = run_slam(slam, get_room_lap()[:7]).keyframes

    assert [keyframe.index for keyframe in keyframes] == list(range(7))
    assert slam.protocol["slam"] == "windows of MonocularPredictor"
    for keyframe in keyframes:
        rotation = keyframe.world_from_camera[:3, :3]
        np.testing.assert_allclose(rotation @ rotation.T, np.eye(3), atol=1e-4)
        assert keyframe.depth.shape == keyframe.image.shape[:2]


def test_device_cpu_keeps_the_model_off_an_available_accelerator(checkpoint_path, monkeypatch):
    # "meta" stands for the accelerator: a model that had been there would have lost its weights.
    monkeypatch.setattr(monocular, "resolve_device", lambda device: torch.device(device.replace("auto", "meta")))
    overrides = ["input=room", "slam=foundation4d", f"slam.predictor.checkpoint={checkpoint_path}", "mode=mono"]
    node = compose_jobs("map", overrides)[0].config["slam"]

    slam = build_slam(node | {"window": 4, "flow": 0}, "mono", "cpu")

    assert len(run_slam(slam, get_room_lap()[:1]).keyframes) == 1
    assert {parameter.device.type for parameter in slam.predictor.model.parameters()} == {"cpu"}
