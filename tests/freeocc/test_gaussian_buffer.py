import copy
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from scene4d.freeocc.mapping.embedding_fusion import count_weakly_labelled_points
from scene4d.freeocc.mapping.gaussian_buffer import GaussianBuffer
from scene4d.freeocc.mapping.gaussians import AnchoredGaussians
from scene4d.freeocc.mapping.keyframes import MapKeyframe
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.mapping.visibility import is_box_in_view, project_points
from scene4d.geometry.cameras import Camera
from scene4d.geometry.gaussians import Gaussians
from scene4d.geometry.se3 import make_pose_from_twist
from scene4d.geometry.se3_torch import quaternion_to_rotation
from scene4d.io.indoor import Frame
from tests.support.rooms import get_room_map, get_small_room


def make_slanted_plane(height, width):
    """Return a frame and its keyframe. The first column is beyond the maximum depth."""
    depth = np.tile(np.linspace(2, 2.5, width, dtype=np.float32), (height, 1))
    depth[:, 0] = 9
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    frame = Frame(0, 0.0, image, Camera.pinhole(50, 60, width / 2, height / 2, width, height), depth, np.eye(4))
    return frame, MapKeyframe.from_frame(frame, 10**6, 8.0)


@pytest.mark.parametrize("stride", [1, 4])
def test_keyframe_points_are_depth_along_camera_rays(stride):
    frame, keyframe = make_slanted_plane(30, 41)
    expected = (frame.camera.compute_rays().numpy() * frame.depth[..., None])[::stride, stride::stride]
    np.testing.assert_allclose(keyframe.unproject(stride)[0], expected.reshape(-1, 3), atol=1e-4)


def test_flying_and_invalid_depth_is_removed_but_thin_pole_stays():
    depth = np.full((120, 160), 3, np.float32)
    depth[:, :40] = 1
    depth[:, 40] = 2
    depth[:, 100] = 1.5
    depth[60, 60:63] = np.nan, np.inf, -1
    row = MapKeyframe.from_frame(dataclasses.replace(get_small_room()[0], depth=depth), 10**6, 8).depth[60]
    np.testing.assert_allclose(row[[39, 40, 41, 60, 61, 62, 100]], [1, 0, 3, 0, 0, 0, 1.5], atol=1e-3)


def test_keyframe_observes_its_own_points_but_not_those_behind_them():
    keyframe = get_room_map().keyframes[0]
    points, pixel_indices = keyframe.unproject()
    pose = keyframe.world_from_camera
    np.testing.assert_array_equal(keyframe.find_visible_pixels(points, pose)[1], pixel_indices)
    for factor in (1.1, -1):
        assert (keyframe.find_visible_pixels(points * np.float32(factor), pose)[1] == -1).all()


@given(st.integers(0, 10_000))
def test_frustum_culling_keeps_every_box_with_a_point_in_view(seed):
    rng = np.random.default_rng(seed)
    points = (rng.normal(0, 2, 3) + rng.normal(0, 0.5, (50, 3))).astype(np.float32)
    view = (make_pose_from_twist(rng.normal(size=6)), (50.0, 60.0, 31.5, 23.5), (48, 64))
    in_view_indices, _, _ = project_points(points, *view)
    assert is_box_in_view(np.stack([points.min(0), points.max(0)]), *view) or not len(in_view_indices)


def test_new_gaussians_are_aligned_with_their_rays_and_have_their_pixel_colour():
    frame, keyframe = make_slanted_plane(10, 41)
    buffer = GaussianBuffer(AnchoredGaussians.empty())
    points, pixel_indices = keyframe.unproject()
    settings = {"focal_length": 50, "spacing": 0.045, "elongation": 3}

    for count in (5, len(points)):
        buffer.append_gaussians(count, np.arange(count), points[:count], keyframe, 7, frame.image, **settings)

    gaussians = buffer.to_tensors()
    np.testing.assert_array_equal(gaussians.means, points)
    np.testing.assert_allclose(gaussians.colours, frame.image.reshape(-1, 3)[pixel_indices] / 255, atol=1e-6)
    np.testing.assert_allclose(gaussians.scales, np.maximum(points[:, 2:] / 50, 0.045) * [0.5, 0.5, 1.5], rtol=1e-6)
    rays = points / np.linalg.norm(points, axis=1, keepdims=True)
    np.testing.assert_allclose(quaternion_to_rotation(gaussians.rotations)[..., 2], rays, atol=1e-5)
    assert (gaussians.keyframe_indices == 7).all()
    assert not gaussians.weights.any()


@given(st.integers(0, 1000))
def test_gaussians_rotate_with_their_anchors(seed):
    ones = torch.ones(16, 3)
    rotations = torch.from_numpy(Rotation.random(16, seed + 1).as_quat()).float()
    gaussians = Gaussians(means=ones, scales=ones, rotations=rotations, opacities=ones[:, 0], colours=ones)
    anchored = AnchoredGaussians.from_unlabelled(gaussians)
    anchored.keyframe_indices = torch.arange(16, dtype=torch.int32) % 8
    poses = np.tile(np.eye(4), (8, 1, 1))
    half_turns = Rotation.from_rotvec(np.pi * np.eye(3))
    poses[:, :3, :3] = Rotation.concatenate([Rotation.random(5, seed), half_turns]).as_matrix()

    actual = quaternion_to_rotation(anchored.transform_from_anchors(poses).rotations)

    expected = poses[anchored.keyframe_indices, :3, :3] @ quaternion_to_rotation(rotations).numpy()
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_compaction_keeps_rows_and_runs_consistent():
    scene_map = get_room_map()
    original = scene_map.gaussians
    kept_indices = (np.random.default_rng(0).random(len(original)) < 0.7).nonzero()[0]
    kept_indices = kept_indices[(kept_indices < 1000) | (kept_indices > 3000)]  # removes whole runs too
    expected = original[torch.from_numpy(kept_indices)]
    buffer = GaussianBuffer(original)

    buffer.keep_gaussians(np.isin(np.arange(len(original)), kept_indices))

    torch.testing.assert_close(vars(buffer.to_tensors()), vars(expected))
    np.testing.assert_array_equal(buffer.find_by_keyframe(3), np.flatnonzero(expected.keyframe_indices == 3))
    centres = expected.compute_centres(scene_map.world_from_cameras)
    box = centres[5000] + np.array([[-0.5], [0.5]])
    inside_indices = ((centres >= box[0]) & (centres <= box[1])).all(1).nonzero()[0]
    candidates = buffer.find_near_box(scene_map.world_from_cameras, box)
    assert np.isin(inside_indices, candidates).all()
    assert len(candidates) < len(centres) / 2


@pytest.mark.parametrize("min_quality", [0.0, 0.5])
def test_weakly_labelled_points_are_counted(min_quality):
    rng = np.random.default_rng(0)
    weights = rng.random((20, 3), np.float32)
    gaussian_indices = rng.integers(-1, 20, 500)
    points = rng.uniform(0.1, 2, (500, 3)).astype(np.float32)
    best_weights = weights[gaussian_indices].max(1) * (gaussian_indices >= 0)
    expected = (best_weights * points[:, 2] <= min_quality).sum()
    assert count_weakly_labelled_points(weights, gaussian_indices, points, min_quality) == expected


@pytest.mark.parametrize("copy_map", [copy.deepcopy, dataclasses.replace, SceneMap.copy])
def test_copy_of_map_has_its_own_gaussians(copy_map):
    copied_map = copy_map(get_room_map())
    copied_map.gaussians.opacities.zero_()
    assert not copied_map.gaussians.opacities.any()
    assert get_room_map().gaussians.opacities.all()
