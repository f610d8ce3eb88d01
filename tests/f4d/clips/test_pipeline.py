"""Assembly, tracking, fusion and rendering, after a model that returns the ground truth."""

import dataclasses

import pytest
import torch

from scene4d.f4d.clips import fusion
from scene4d.f4d.clips.clip import PredictedClip
from scene4d.f4d.clips.evaluation import ClipEvaluator
from scene4d.f4d.clips.gaussian_scene import GaussianScene
from scene4d.f4d.heads.gaussians import downsample_colours
from scene4d.geometry.boxes import Boxes
from scene4d.io.occupancy import OCCUPIED
from scene4d.utils.errors import UserError
from tests.support.oracle import OracleModel


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_exact_windows_get_perfect_metrics(street, clip, predict_street, tmp_path, device):
    if device != "cpu":
        clip = predict_street(tmp_path, OracleModel(street).to(device))
    scene = GaussianScene(clip, device=device)
    evaluator = ClipEvaluator(street, street.spec, has_predicted_poses=True)

    evaluator.update(clip, 0, scene)
    metrics, _ = evaluator.compute(tmp_path)

    assert metrics["clips/timestamps"] == 14
    assert metrics["trajectory/ate_unaligned_cm"] < 0.1
    assert metrics["depth/abs_rel"] < 1e-6
    assert metrics["occupancy/miou"] == 1
    assert metrics["detection/mAP_present"] > 0.999
    assert metrics["tracking/HOTA"] > 0.9
    assert metrics["render/psnr"] > 20
    assert (fusion.fuse_occupancy(clip, device).state == OCCUPIED).any()
    assert 0 < len(fusion.fuse_gaussians(scene, 9999)) <= 9999


def test_stitching_applies_its_scale_to_depth_and_boxes(street, clip, predict_street, tmp_path):
    model = OracleModel(street, window_scales=[1, 1.3, 0.8])

    stitched = predict_street(tmp_path, model, assembly="stitch_masked")

    for name in ("world_from_camera", "world_from_vehicle"):
        torch.testing.assert_close(getattr(stitched.timeline, name), getattr(clip.timeline, name), atol=0.01, rtol=0)
    torch.testing.assert_close(stitched.read_depth_maps(12).depth, clip.read_depth_maps(12).depth, atol=0, rtol=0.003)
    torch.testing.assert_close(stitched.tracks[12].centre, clip.tracks[12].centre, atol=0.03, rtol=0)


def test_images_are_encoded_once_and_interrupted_prediction_resumes(street, clip, predict_street, tmp_path):
    model = OracleModel(street)
    segments = []

    def interrupt_after_two_windows(segment):
        segments.append(segment)
        if len(segments) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        predict_street(tmp_path, model, on_window=interrupt_after_two_windows)
    assert model.encoded_timestamp_count == 10
    assert segments[1].timeline.frames.tolist() == [6, 7, 8, 9]
    expected_poses = clip.timeline.world_from_camera[6:10]
    torch.testing.assert_close(segments[1].timeline.world_from_camera, expected_poses, atol=1e-3, rtol=0)

    resumed = predict_street(tmp_path, model)

    assert model.encoded_timestamp_count == 10 + 6
    torch.testing.assert_close(vars(resumed.timeline), vars(clip.timeline), atol=0, rtol=0)


def test_actors_follow_their_tracks_between_source_timestamps(clip, ground_truth):
    scene = GaussianScene(clip, sources=1)
    layer = scene.read_layer(4)  # the source timestamp nearest to 0.59 s
    boxes = ground_truth.boxes[6].transform(ground_truth.world_from_vehicle[6])

    static_means, moved_means = scene.compute_gaussians_at(0.59).means.split([len(layer.static), len(layer.dynamic)])

    assert torch.equal(static_means, layer.static.means)
    assert boxes.contains(moved_means, 0.3).any(-1).float().mean() > 0.9
    assert boxes.contains(layer.dynamic.means, 0.3).any(-1).float().mean() < 0.7


def test_scene_without_tracks_renders(clip, ground_truth):
    scene = GaussianScene(dataclasses.replace(clip, tracks=[Boxes.empty()] * len(clip)))
    assert (scene.render_leave_one_out(6) - downsample_colours(ground_truth.images[6])).abs().mean() < 0.08


def test_shifted_rig_renders_as_camera_at_that_pose(clip, ground_truth):
    scene = GaussianScene(clip)
    world_from_camera = ground_truth.world_from_camera[4, :1].clone()
    world_from_camera[0, :3, 3] += 1.5 * ground_truth.world_from_vehicle[4, :3, 1]

    shifted = scene.render_rig(0.4, [0], shift=(0, 1.5, 0))

    assert (shifted - scene.render(0.4, ground_truth.dense_camera[:1], world_from_camera)).abs().mean() < 1e-3
    assert (shifted - scene.render_rig(0.4, [0])).abs().mean() > 0.01


def test_saved_clip_renders_the_same(clip, tmp_path):
    clip.save(tmp_path)
    reopened = PredictedClip.open(tmp_path)
    assert torch.equal(GaussianScene(reopened).render_rig(0.77, [3]), GaussianScene(clip).render_rig(0.77, [3]))


def test_saved_clip_refuses_replaced_window(street, predict_street, tmp_path):
    predict_street(tmp_path / "windows").save(tmp_path)
    (tmp_path / "windows/000001.safetensors").unlink()

    predict_street(tmp_path / "windows", OracleModel(street, window_scales=[1.2]))

    with pytest.raises(UserError, match=r"000001\.safetensors has been replaced"):
        PredictedClip.open(tmp_path)
