import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree

from scene4d.freeocc.exports.navigation import Navigator
from scene4d.io.nav2 import FloorPlan
from scene4d.io.occupancy import FREE, OCCUPIED, UNKNOWN
from scene4d.utils.errors import UserError


def make_two_rooms(door_width=0.8):
    """Return rooms of 4 x 4 m either side of a wall at x = 4, whose door ends at y = 3.9. The walk is in the first."""
    state = np.full((160, 80), OCCUPIED, np.uint8)
    state[1:-1, 1:-1] = FREE
    state[79:81, : 78 - round(door_width / 0.05)] = OCCUPIED
    state[79:81, 78:] = OCCUPIED
    map_from_world = np.array([[0, -1, 0, 1], [1, 0, 0, 2], [0, 0, 1, 3], [0, 0, 0, 1.0]])
    return FloorPlan(state, (0, 0), 0.05, map_from_world, (0.1, 1.5), np.array([[2.0, 2.0], [1.0, 1.0]]))


@settings(max_examples=25, deadline=None)
@given(st.floats(0.05, 0.35), st.floats(0.5, 7.5), st.floats(0.5, 2), st.floats(-3, 3))
def test_goal_faces_the_box_and_its_path_is_collision_free(radius, x, y, yaw):
    plan = make_two_rooms()
    goal = Navigator(plan, radius, start=np.array([1.0, 3.0])).find_goal_pose(
        np.array([x, y]), np.array([0.6, 0.3]), yaw
    )

    obstacles = KDTree((np.argwhere(plan.state != FREE) + 0.5) * 0.05)
    assert obstacles.query(goal.path)[0].min() >= radius + 0.0249
    assert np.abs(np.diff(goal.path, axis=0)).max(initial=0) < 0.051
    np.testing.assert_allclose(goal.path[[0, -1]], [[1, 3], goal.position], atol=0.03)
    assert radius < goal.distance < radius + 0.2
    map_from_robot = plan.map_from_world @ goal.world_from_robot
    ahead, left, up, _ = np.linalg.solve(map_from_robot, [x, y, 0, 1])
    assert ahead > 0
    np.testing.assert_allclose([left, up], 0, atol=1e-9)


def test_goal_is_on_the_side_of_the_wall_from_which_the_object_was_seen():
    plan = make_two_rooms()
    plan.state[81:97, :40] = OCCUPIED  # a desk in the second room, with a cup by the wall
    goal = Navigator(plan, 0.22).find_goal_pose(np.array([4.15, 1.0]), np.array([0.1, 0.1]), 0, np.array([[6.0, 1.0]]))
    assert goal.position[0] > 4.85
    assert goal.path_length > 6  # through the door


def test_room_behind_a_narrow_door_has_no_goal():
    plan = make_two_rooms(door_width=0.4)
    box = (np.array([7.0, 1.0]), np.array([0.3, 0.3]))
    assert Navigator(plan, 0.22).find_goal_pose(*box) is None
    assert Navigator(plan, 0.15).find_goal_pose(*box) is not None
    assert Navigator(plan, 3.0).find_goal_pose(*box) is None


@pytest.mark.parametrize(("door_width", "frontier_count"), [(0.8, 1), (0.3, 0)])
def test_frontier_is_the_reachable_border_of_a_large_unknown_region(door_width, frontier_count):
    plan = make_two_rooms(door_width)
    plan.state[120:] = UNKNOWN
    plan.state[30:38, 50:58] = UNKNOWN  # a pocket

    frontiers = Navigator(plan, 0.22).find_frontiers()

    assert len(frontiers) == frontier_count
    for frontier in frontiers:
        np.testing.assert_allclose(frontier.positions[:, 0], 5.975)
        assert frontier.length == pytest.approx(3.9)
        np.testing.assert_allclose([*frontier.goal.position, frontier.goal.yaw], [5.75, 2, 0], atol=0.06)


def test_negative_radius_is_refused():
    with pytest.raises(UserError, match="robot_radius"):
        Navigator(make_two_rooms(), -1)
