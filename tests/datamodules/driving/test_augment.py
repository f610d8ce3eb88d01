"""Each augmentation must leave a window that is a consistent recording: labels, poses and images still agree."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scene4d.datamodules.driving.augment import Augmentation, crop_window
from scene4d.datamodules.driving.window_transforms import mirror_window, reverse_time
from scene4d.datamodules.generated.street import Streets
from scene4d.geometry.se3_torch import invert_pose, transform_points
from scene4d.io.driving import FREE_LABEL, IGNORE_LABEL

SIZE = (56, 112)
GRID = Streets.spec.grid
GEOMETRIC = Augmentation(flip=0.5, rotation=0.4, scale=0.2, reverse=0.5, cameras=3)


@cache
def load_window(lens="pinhole"):
    sample = Streets("val", val_scenes=1, frames=8, lens=lens).load(0, [0, 1, 2, 4], SIZE)
    return sample.select_timestamps([0, 2, 3]).replace(held_out=sample.replace(occupancy=None).select_timestamps([1]))


def unproject_depth(window):
    """Return the [t, c, h, w, 3] points in the vehicle frame of their label time."""
    vehicle_from_camera = invert_pose(window.world_from_vehicle)[:, None] @ window.world_from_camera
    camera_points = window.dense_camera.compute_rays() * window.depth[..., None]
    return transform_points(vehicle_from_camera[:, :, None, None], camera_points)


def compute_occupied_fraction(window):
    """Return the fraction of the depth points in labelled voxels whose voxel is occupied."""
    cells, is_inside = GRID.locate_points(unproject_depth(window)[0][window.depth[0] > 0])
    labels = window.occupancy[0][cells[is_inside].unbind(-1)]
    return (labels[labels != IGNORE_LABEL] != FREE_LABEL).float().mean()


def count_points_in_boxes(window, margin):
    is_inside = window.boxes.contains(unproject_depth(window).flatten(1, 3), margin).any(-1)
    return (is_inside & (window.depth.flatten(1) > 0)).sum().item()


@given(st.integers(0, 1000))
def test_poses_times_and_box_motion_stay_consistent(seed):
    window = GEOMETRIC.transform_window(load_window(), GRID, np.random.default_rng(seed))

    assert window.images.shape[1] == window.held_out.images.shape[1] == 3
    assert window.times[0, 0] == 0 and (window.times.diff(dim=0) > 0).all()
    torch.testing.assert_close(window.world_from_vehicle[0], torch.eye(4), atol=1e-5, rtol=0)
    for poses in (window.vehicle_from_camera, window.world_from_camera, window.held_out.world_from_camera):
        torch.testing.assert_close(invert_pose(poses) @ poses, torch.eye(4).expand_as(poses), atol=1e-4, rtol=0)
        assert (poses.det() > 0).all()
    # The held-out pose lies on the trajectory at its own time.
    held_out_position = window.held_out.world_from_vehicle[0, :3, 3]
    positions = window.world_from_vehicle[:, :3, 3].numpy().T
    expected = [np.interp(window.held_out.label_times[0], window.label_times, axis) for axis in positions]
    assert held_out_position.tolist() == pytest.approx(expected, abs=0.05)
    # Boxes move in the world at their velocity.
    first, second = (window.boxes[index].transform(window.world_from_vehicle[index]) for index in (0, 1))
    rows, columns = ((first.track[:, None] == second.track) & (first.track[:, None] >= 0)).nonzero().T
    velocity = (second.centre[columns] - first.centre[rows])[:, :2] / window.label_times.diff()[0]
    assert velocity.norm(dim=-1).max() > 1
    torch.testing.assert_close(velocity, (first.velocity[rows] + second.velocity[columns]) / 2, atol=0.1, rtol=0)


@pytest.mark.parametrize("seed", range(4))
def test_depth_still_lies_in_the_boxes_and_occupied_voxels(seed):
    original = load_window()
    augmentation = Augmentation(flip=0.5, rotation=0.4, scale=0.2, reverse=0.5)

    window = augmentation.transform_window(original, GRID, np.random.default_rng(seed))

    scale = (window.depth.sum() / original.depth.sum()).item()
    expected_count = count_points_in_boxes(original, 0.1)
    assert expected_count > 100
    assert count_points_in_boxes(window, 0.1 * scale) == pytest.approx(expected_count, rel=0.01)
    assert compute_occupied_fraction(window) > 0.7 * compute_occupied_fraction(original) > 0.4


@pytest.mark.parametrize("lens", ["pinhole", "radtan", "ftheta"])
def test_mirroring_negates_the_y_of_every_pixel(lens):
    original = load_window("ftheta" if lens == "ftheta" else "pinhole")
    if lens == "radtan":
        distortion = torch.tensor([-0.05, 0.01, 0.01, 0.02, 0]).expand(6, 5)
        original = original.replace(camera=original.camera.replace(lens=lens, distortion=distortion))

    mirrored = mirror_window(original, GRID)

    expected = unproject_depth(original) * torch.tensor([1, -1, 1])
    torch.testing.assert_close(unproject_depth(mirrored).flip(-2), expected, atol=2e-3, rtol=1e-4)
    assert torch.equal(mirrored.images.flip(-1), original.images)
    assert torch.equal(mirrored.occupancy.flip(2), original.occupancy)


def test_reversing_twice_restores_the_window():
    original = load_window()
    restored = reverse_time(reverse_time(original))
    for name in ("images", "times", "world_from_camera", "global_from_world"):
        torch.testing.assert_close(getattr(restored, name), getattr(original, name), atol=1e-4, rtol=0)
        torch.testing.assert_close(
            getattr(restored.held_out, name), getattr(original.held_out, name), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(("top", "left", "size"), [(4, 10, (28, 56)), (-6, -20, (84, 140))])
def test_cropping_and_padding_keep_each_pixel_on_its_ray(top, left, size):
    original = load_window()

    window = crop_window(original, top, left, size)

    assert window.images.shape[-2:] == size
    source_pixel = (..., 10, 20)
    pixel = (..., 10 - top // 2, 20 - left // 2)
    torch.testing.assert_close(
        unproject_depth(window).movedim(-1, 0)[pixel], unproject_depth(original).movedim(-1, 0)[source_pixel]
    )
    assert torch.equal(window.images[..., 20 - top, 40 - left], original.images[..., 20, 40])
    if top < 0:
        assert not window.depth[..., 0, :].any() and (window.semantics[..., 0, :] == IGNORE_LABEL).all()


def test_dropping_cameras_masks_the_labels_behind_the_remaining_one():
    original = load_window()

    window = Augmentation(cameras=1).transform_window(original, GRID, np.random.default_rng(0))

    camera_from_vehicle = invert_pose(window.vehicle_from_camera[0])
    assert 0 < window.boxes.valid.sum() < original.boxes.valid.sum()
    assert (
        transform_points(camera_from_vehicle, window.boxes.compute_corners())[window.boxes.valid][..., 2].amax(-1).min()
        > 0
    )
    is_behind = transform_points(camera_from_vehicle, GRID.compute_centres())[..., 2] < 0
    assert (window.occupancy[:, is_behind] == IGNORE_LABEL).all()
    assert (window.occupancy != IGNORE_LABEL).any()
