import numpy as np
import pytest
import torch

from scene4d.datamodules.generated.room import CLASSES, Room
from scene4d.utils.errors import UserError
from tests.support.rooms import compute_world_points, get_small_room
from tests.support.solid_occupancy import compute_solid_ground_truth


def test_seed_determines_the_room():
    first, repeated, other = (Room(seed, 2, 32)[1] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.image, repeated.image)
    assert np.abs(first.depth - other.depth).mean() > 0.1


@pytest.mark.parametrize("seed", range(8))
def test_trajectory_keeps_its_clearance_and_observes_every_class(seed):
    frames = list(Room(seed, 24, 96))
    assert min(frame.depth.min() for frame in frames) > 0.3
    assert set(np.unique([frame.labels for frame in frames])) == set(range(len(CLASSES)))


def test_depth_poses_labels_and_occupancy_are_consistent():
    room = get_small_room()
    solid = compute_solid_ground_truth(room)
    observed = room.compute_observed_ground_truth()
    frame = room[4]
    points = compute_world_points(frame)

    voxels = tuple(solid.grid.locate_points(torch.from_numpy(points))[0].T)

    assert (solid.labels[voxels] > 0).mean() > 0.98
    assert (observed.labels[voxels] == frame.labels.ravel() + 1).mean() > 0.9
    floor_heights = points[frame.labels.ravel() == CLASSES.index("floor"), 2]
    assert np.ptp(floor_heights) < 1e-4


def test_invalid_argument_is_named():
    with pytest.raises(UserError, match="width must be an integer >= 16, got 8"):
        Room(width=8)
