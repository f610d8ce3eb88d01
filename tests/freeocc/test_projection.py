import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from scene4d.datamodules.generated.room import CLASSES, Room
from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.freeocc.evaluation import count_occupancy_confusion
from scene4d.freeocc.mapping.gaussians import AnchoredGaussians
from scene4d.freeocc.projection import projector
from scene4d.freeocc.projection.projector import grid_around, project, project_gaussians
from scene4d.freeocc.projection.rules import Paper, Released, Widened
from scene4d.geometry.cameras import Camera
from scene4d.geometry.grids import VoxelGrid
from scene4d.io.indoor import Frame
from scene4d.io.occupancy import FREE, OCCUPIED, UNKNOWN
from scene4d.utils.errors import UserError
from tests.support.rooms import build_mapper, compute_world_points, create_mapper, get_room_map, get_small_room
from tests.support.solid_occupancy import compute_solid_ground_truth


def make_wall_frame(distance):
    camera = Camera.pinhole(80, 80, 31.5, 23.5, 64, 48)
    return Frame(0, 0, np.zeros((48, 64, 3), np.uint8), camera, np.full((48, 64), distance, np.float32), np.eye(4))


def assert_surfaces_are_closed_and_thin(scene_map, frames, voxel_size):
    grid = grid_around(scene_map.extent(), voxel_size, margin=3)
    point_counts = np.zeros(grid.voxel_count, np.int32)
    frame_counts = np.zeros(grid.voxel_count, np.int32)
    for frame in frames:
        voxel_indices, is_inside = grid.locate_points(torch.from_numpy(compute_world_points(frame)))
        flat_indices, counts = np.unique(grid.flatten(voxel_indices[is_inside]), return_counts=True)
        point_counts[flat_indices] += counts
        frame_counts[flat_indices] += 1
    state = project(scene_map, grid, device="cpu").state.ravel()
    well_observed_state = state[(point_counts >= 10) & (frame_counts >= 3)]
    assert len(well_observed_state) > 100
    assert (well_observed_state == OCCUPIED).mean() >= 0.97
    assert (well_observed_state == FREE).mean() < 0.005
    assert (state == OCCUPIED).sum() <= 1.5 * (point_counts > 0).sum()


@pytest.mark.parametrize("source", ["generated", "real"])
def test_surfaces_have_no_holes_and_stay_thin(source, request):
    if source == "real":
        frames = list(open_recording(request.getfixturevalue("real_data") / "indoor/hololens")[86:94])
    else:
        room = Room(seed=5, frames=100, width=320)
        frames = [room[index] for index in range(4)]
    scene_map = build_mapper(frames, semantics=None).map
    for voxel_size in (0.02, 0.04, 0.08, 0.16):
        assert_surfaces_are_closed_and_thin(scene_map, frames, voxel_size)


@given(st.floats(1.0, 1.16), st.sampled_from([0.01, 0.02, 0.05, 0.08, 0.16]))
def test_wall_at_any_offset_is_closed_with_free_space_in_front_and_unknown_behind(distance, voxel_size):
    scene_map = build_mapper([make_wall_frame(distance)], semantics=None).map
    grid = VoxelGrid((-0.16, -0.16, 0.64), voxel_size, tuple(round(side / voxel_size) for side in (0.32, 0.32, 0.96)))
    state = project(scene_map, grid, device="cpu").state
    depths = grid.compute_centres()[0, 0, :, 2].numpy()
    assert set((state == OCCUPIED).sum(2).ravel()) <= {1, 2}
    assert (state[..., depths < distance - voxel_size] == FREE).all()
    assert (state[..., depths > distance + voxel_size] == UNKNOWN).all()


def test_paper_rule_misses_a_wall_between_voxel_centres():
    scene_map = build_mapper([make_wall_frame(1.28)], semantics=None, elongation=1).map
    grid = grid_around(scene_map.extent(), 0.16)
    assert not (project(scene_map, grid, rule=Paper(), device="cpu").state == OCCUPIED).any()


def test_paper_rule_matches_its_equations():
    rng = np.random.default_rng(0)
    means = rng.uniform(0, 0.6, (30, 3))
    scales = rng.uniform(0.03, 0.1, (30, 3))
    rotations = Rotation.random(30, rng)
    opacities = rng.uniform(0.1, 1, 30)
    scores = rng.normal(size=(30, 4))
    grid = VoxelGrid((0, 0, 0), 0.1, (6, 6, 6))
    offsets = grid.compute_centres().view(-1, 1, 3).numpy() - means
    support = np.exp(-0.5 * ((np.einsum("vni,nij->vnj", offsets, rotations.as_matrix()) / scales) ** 2).sum(-1))
    probability = 1 - (1 - support).prod(1)
    labels = (support * opacities / scales.prod(1) @ scores).argmax(1) + 1
    gaussians = AnchoredGaussians(
        means=torch.tensor(means).float(),
        scales=torch.tensor(scales).float(),
        rotations=torch.tensor(np.roll(rotations.as_quat(), 1, 1)).float(),
        opacities=torch.tensor(opacities).float(),
        colours=torch.zeros(30, 3),
        keyframe_indices=torch.zeros(30, dtype=torch.int32),
        embedding_indices=torch.arange(30, dtype=torch.int32)[:, None],
        weights=torch.ones(30, 1),
        object_ids=torch.zeros(30, dtype=torch.int32),
    )

    actual = project_gaussians(gaussians, torch.tensor(scores).float(), grid, tuple("abcd"), Paper(), "cpu")

    is_unambiguous = np.abs(probability - 0.5) > 0.01
    assert 20 < (probability > 0.5).sum() < 200
    np.testing.assert_array_equal(actual.label.ravel()[is_unambiguous], (labels * (probability > 0.5))[is_unambiguous])


@pytest.mark.parametrize(("rule", "shift"), [(Released(shift=0), 0), (Released(), 0.5)])
def test_released_rule_dilates_the_voxels_of_the_centres(rule, shift):
    grid = get_small_room().make_grid(0.08)
    voxel_indices, _ = grid.locate_points(get_room_map().get_world_gaussians().means - 0.08 * shift)
    has_centre = np.zeros(grid.shape, bool)
    has_centre[tuple(voxel_indices.T)] = True
    is_occupied = project(get_room_map(), grid, rule=rule, device="cpu").state == OCCUPIED
    assert (is_occupied != ndimage.binary_dilation(has_centre, np.ones((3, 3, 3)))).sum() < 0.001 * is_occupied.sum()


def test_room_occupancy_matches_ground_truth():
    observed = get_small_room().compute_observed_ground_truth()
    solid = compute_solid_ground_truth(get_small_room())
    occupancy = project(get_room_map(), observed.grid, device="cpu")
    metrics = count_occupancy_confusion(occupancy, observed, CLASSES).compute()
    assert metrics["occupancy/recall"] > 0.97
    assert metrics["occupancy/miou"] > 0.7
    is_interior = ndimage.binary_erosion(solid.labels > 0)
    assert is_interior.sum() > 1000
    assert not (occupancy.state[is_interior] == FREE).any()
    assert (occupancy.state[solid.labels == 0] == FREE).mean() > 0.6
    assert not occupancy.label[occupancy.state != OCCUPIED].any()


@pytest.mark.parametrize("rule", [Widened(), Paper(), Released()])
def test_splitting_into_blocks_does_not_change_labels(rule, monkeypatch):
    grid = grid_around(get_room_map().extent(), 0.16)
    expected = project(get_room_map(), grid, rule=rule, device="cpu")
    monkeypatch.setattr(projector, "_MAX_BLOCK_VOXELS", grid.voxel_count // 3)
    assert (project(get_room_map(), grid, rule=rule, device="cpu").label != expected.label).sum() <= 2


def test_incremental_occupancy_equals_full_projection():
    mapper = create_mapper(voxel_size=0.16)
    assert (mapper.occupancy().state == UNKNOWN).all()
    for index in range(5):
        mapper.add(get_small_room()[index])
        mapper.occupancy().state[:] = OCCUPIED  # the caller owns the arrays
    actual = mapper.occupancy()
    expected = project(mapper.map, actual.grid, device="cpu")
    assert (actual.state != expected.state).sum() + (actual.label != expected.label).sum() <= 2


def test_georeferenced_coordinates_lose_no_precision():
    frames = [get_small_room()[index] for index in range(2)]
    offset = np.zeros((4, 4))
    offset[:3, 3] = 400_000, 5_000_000, 400
    utm_frames = [dataclasses.replace(frame, world_from_camera=frame.world_from_camera + offset) for frame in frames]
    assert (build_mapper(frames).occupancy().state != build_mapper(utm_frames).occupancy().state).sum() <= 5


@pytest.mark.parametrize(
    ("side", "voxel_size", "message"), [(50, 0.005, "limit"), (1, 0.001, "from 0.005"), (1, 0, "from")]
)
def test_oversized_and_invalid_grids_are_refused(side, voxel_size, message):
    with pytest.raises(UserError, match=message):
        grid_around(np.array([[0, 0, 0], [side] * 3]), voxel_size)
