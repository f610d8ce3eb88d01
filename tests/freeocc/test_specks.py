import numpy as np
import pytest
from scipy import ndimage

from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.freeocc.exports.floor_plan import build_floor_plan
from scene4d.freeocc.exports.navigation import Navigator
from scene4d.geometry.se3 import transform_points
from scene4d.io.occupancy import FREE, OCCUPIED, UNKNOWN
from tests.support.rooms import build_mapper
from tests.support.shapes import FLOOR, make_box, make_look_at_pose, render_frames

WALK = [make_look_at_pose((x, 0, 1.5), (x + 2, 0, 0)) for x in (0, 0.3, 0.6)]


def build_plan(frames, **settings):
    return build_floor_plan(build_mapper(frames, semantics=None, max_depth=4.0).map, **settings)


def get_state(plan, x, y):
    return plan.state[*plan.locate_cells(transform_points(plan.map_from_world, np.array([[x, y, 0.0]]))[0, :2])]


@pytest.mark.parametrize("frame_count", [1, 3])
def test_specks_are_removed_and_thin_legs_and_small_objects_are_kept(frame_count):
    obstacles = [
        make_box((2.225, 0.525, 0.35), (0.015, 0.015, 0.7)),
        make_box((2.225, -0.525, 0.08), (0.12, 0.12, 0.16)),
        make_box((2.025, 0.025, 0.6), (0.12, 0.12, 0.04)),  # as a seat on legs that give no depth
    ]
    clean_frames = render_frames([FLOOR, *obstacles], WALK[:frame_count], width=320)
    frames = render_frames([FLOOR, *obstacles], WALK[:frame_count], width=320)
    rng = np.random.default_rng(0)
    for frame in frames:
        for row, column in rng.integers((150, 5), (230, 310), (12, 2)):
            frame.depth[row : row + 3, column : column + 3] *= rng.choice([0.5, 0.75, 1.4])

    plan = build_plan(frames, footprint_radius=0)

    expected = build_plan(clean_frames, footprint_radius=0)
    actual_cells, expected_cells = (
        each.compute_centres(np.argwhere(each.state == OCCUPIED)) for each in (plan, expected)
    )
    np.testing.assert_allclose(actual_cells, expected_cells, atol=1e-9)
    assert [get_state(plan, x, y) for x, y in ((2.225, 0.525), (2.225, -0.525), (2.025, 0.025))] == [OCCUPIED] * 3


def test_footprint_is_cleared_but_not_over_or_behind_an_obstacle():
    wall = make_box((0, -0.2, 0.5), (10, 0.05, 1))
    table = make_box((2.5, 0.3, 0.7), (1, 0.8, 0.05))
    poses = [make_look_at_pose((x, 0, 1.5), (x + 2, 0, 0)) for x in (-1.5, -0.9, -0.3, 0.3, 0.9, 1.5, 2.1)]
    frames = render_frames([FLOOR, wall, table], poses)

    plan = build_plan(frames)

    assert get_state(plan, -1.5, 0) == get_state(plan, -1.2, 0.25) == FREE
    assert get_state(plan, -1.5, 0.4) == get_state(plan, 0.3, -0.29) == UNKNOWN
    assert get_state(plan, 2.1, 0) == OCCUPIED  # the camera leant over the table
    assert get_state(build_plan(frames, footprint_radius=0), -1.5, 0) == UNKNOWN


def make_split_level_floor(edge_x):
    return [make_box((edge_x - 5, 0, -0.1), (10, 10, 0.2)), make_box((0, 0, -0.3), (100, 100, 0.2))]


def test_step_between_two_large_floors_does_not_tilt_the_plan():
    plan = build_plan(render_frames(make_split_level_floor(2.5), WALK))
    np.testing.assert_allclose(plan.map_from_world[2, :3], [0, 0, 1], atol=0.002)
    assert {get_state(plan, 2.0, 0), get_state(plan, 3.2, 0)} == {FREE, OCCUPIED}


@pytest.mark.parametrize("slope", [0.07, -0.07])
def test_ramp_is_free_and_an_object_on_it_is_not(slope):
    poses = [make_look_at_pose((x, 0, 1.5), (x + 2, 0, 0)) for x in np.arange(-8, 5.0)]
    steps = [make_box((x + 0.05, 0, slope * (x - 1) - 0.5), (0.1, 10, 1)) for x in np.arange(1, 10, 0.1)]
    shapes = [make_box((-9, 0, -0.1), (20, 10, 0.2)), *steps, make_box((6, 0.8, 5 * slope + 0.05), (0.3, 0.3, 0.3))]

    plan = build_plan(render_frames(shapes, poses), up=[0, 0, 1])

    assert [get_state(plan, x, 0.4) for x in np.arange(-4, 6.1)] == [FREE] * 11
    assert get_state(plan, 6, 0.8) == OCCUPIED


def test_drop_is_occupied_and_a_reflection_in_the_floor_is_not():
    frames = render_frames(make_split_level_floor(3.3), WALK)
    assert get_state(build_plan(frames), 4.0, 0) == OCCUPIED

    frames = render_frames([FLOOR], WALK)
    frames[0].depth[65:80, 70:90] *= 1.7
    assert not (build_plan(frames).state == OCCUPIED).any()


def test_robot_can_follow_a_real_walk_from_its_start(real_data):
    recording = open_recording(real_data / "indoor/hololens")
    indices = [*range(0, 330, 6), *range(330, 340)]  # the last ones show specks in a doorway
    plan = build_floor_plan(build_mapper((recording[index] for index in indices), semantics=None).map)
    positions = (plan.map_from_world @ np.array([recording.poses[index] for index in indices]))[:, :2, 3]
    cells = plan.locate_cells(positions)
    is_reachable = Navigator(plan, 0.22, start=positions[0]).is_reachable

    assert (plan.state[*cells.T] == FREE).mean() >= 0.98
    assert is_reachable[*cells[0]]
    assert ndimage.distance_transform_edt(~is_reachable)[*cells.T].max() * plan.resolution < 0.5
