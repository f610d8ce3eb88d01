import numpy as np
import pytest
from evo.tools import file_interface
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from scene4d.io.pose_convention import BODY_FROM_CAMERA_ROTATIONS, DIRECTIONS, METRES_PER_UNIT, PoseConvention
from scene4d.io.text_tables import read_rows
from scene4d.io.trajectory import (
    make_poses_from_vectors,
    parse_pose_matrix,
    read_trajectory,
    sample_poses,
    validate_pose_times,
    write_trajectory,
)
from scene4d.utils.errors import UserError

SEEDS = st.integers(0, 2**32 - 1)
ROW = np.array([9, 1, 2, 3, 0.1, 0.3, 0.3, 0.9])
XYZW_ROW = "9 1 2 3 0.1 0.3 0.3 0.9"
WXYZ_ROW = "9 1 2 3 0.9 0.1 0.3 0.3"


def assert_holds_row(path, convention=None):
    times, poses = read_trajectory(path, convention)
    assert times.tolist() == [9]
    np.testing.assert_allclose(poses, make_poses_from_vectors(ROW[None, 1:]))


@given(SEEDS, st.integers(1, 20))
def test_written_trajectory_is_read_back_here_and_by_evo(tmp_path_factory, seed, pose_count):
    rng = np.random.default_rng(seed)
    path = tmp_path_factory.mktemp("trajectory") / "trajectory.txt"
    times = 1.3e9 + rng.uniform(0.01, 1, pose_count).cumsum()
    poses = make_poses_from_vectors(rng.normal(size=(pose_count, 7)))

    write_trajectory(path, times, poses)

    evo_trajectory = file_interface.read_tum_trajectory_file(path)
    for actual_times, actual_poses in (read_trajectory(path), (evo_trajectory.timestamps, evo_trajectory.poses_se3)):
        np.testing.assert_allclose(actual_times, times, atol=2e-6, rtol=0)
        np.testing.assert_allclose(actual_poses, poses, atol=1e-7)


@given(
    st.lists(st.lists(st.floats(allow_nan=False), min_size=1, max_size=5), min_size=1, max_size=4),
    st.sampled_from([" ", ",", ", ", "\t", ";"]),
    st.sampled_from(["\n", "\r\n", " # note\n", "\n\n"]),
    st.sampled_from(["", "\ufeff", "# 1 2\n", "t,x,y\n"]),
)
def test_rows_are_read_however_they_are_separated(tmp_path_factory, rows, separator, line_ending, header):
    path = tmp_path_factory.mktemp("table") / "rows.txt"
    path.write_bytes((header + "".join(separator.join(map(repr, row)) + line_ending for row in rows)).encode())
    assert read_rows(path) == rows


@given(
    st.permutations(range(8)),
    st.sampled_from(
        [
            "t x y z qx qy qz qw",
            "Time(s) tx ty tz q_x q_y q_z q_w",
            "stamp p.x p.y p.z rx ry rz rw",
            "%time pose.position.x pose.position.y pose.position.z "
            "pose.orientation.x pose.orientation.y pose.orientation.z pose.orientation.w",
            "timestamp p_RS_R_x[m] p_RS_R_y[m] p_RS_R_z[m] q_RS_x[] q_RS_y[] q_RS_z[] q_RS_w[]",
        ]
    ),
    st.sampled_from(["", "# ", "# format: "]),
    st.sampled_from([",", " ", "\t"]),
)
def test_header_gives_the_order_of_the_columns(tmp_path_factory, order, names, prefix, separator):
    path = tmp_path_factory.mktemp("trajectory") / "poses.csv"
    names = names.replace("%", "") if order[0] else names  # elsewhere it would start a comment
    path.write_text(prefix + "\n".join(separator.join(map(str, np.take(row, order))) for row in (names.split(), ROW)))
    assert_holds_row(path)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("# format: timestamp tx ty tz qw qx qy qz", WXYZ_ROW),
        ("# columns = frame_id tx ty tz qw qx qy qz (camera to world)", WXYZ_ROW),
        ("# time, position, quaternion (w, x, y, z)", WXYZ_ROW),
        ("# t xyz wxyz", WXYZ_ROW),
        ("Time (s),Pos X,Pos Y,Pos Z,Quat W,Quat X,Quat Y,Quat Z", WXYZ_ROW),
        ("# index now max ray quiz key box buzz", XYZW_ROW),
        ("# x y z are in metres and t is in seconds", XYZW_ROW),
        ("a,b,c,d,e,f,g,h", XYZW_ROW),
    ],
)
def test_only_column_names_change_the_order(tmp_path, header, row):
    (tmp_path / "poses.txt").write_text(f"{header}\n{row}\n")
    assert_holds_row(tmp_path / "poses.txt")


def test_quaternion_order_setting_overrides_the_header(tmp_path):
    (tmp_path / "poses.txt").write_text(f"# t x y z qx qy qz qw\n{WXYZ_ROW}\n")
    assert_holds_row(tmp_path / "poses.txt", PoseConvention(quaternion_order="wxyz"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1 2 3 0 0 0\n", "row of 7"),
        ("0 1 2 3 0 0 0 5\n", "unit quaternions"),
        ("0 1 2 3 0 0 0 1\n1 oops\n", "line 2"),
        ("t,x,y,z,qx,qy,qz,qw\nn/a,1,2,3,0,0,0,1\n", "line 2"),
        ("#N/A,1,2,3,0,0,0,1\n", "line 1"),
        ("0,0;1,5;2,5;3,5;0,0;0,0;0,0;1,0\n", "decimal comma"),
        ("when,qx,qy,qz,qw,x,y,z\n0,0,0,0,1,0,0,0\n", "cannot tell the column order"),
    ],
)
def test_invalid_trajectory_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "poses.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        read_trajectory(tmp_path / "poses.txt")


def test_duplicate_times_are_refused_only_with_different_poses():
    times = np.array([0, 0, 1, 1])
    validate_pose_times(times, make_poses_from_vectors(np.tile(ROW[1:], (4, 1))), "file")
    with pytest.raises(UserError, match="2 duplicate timestamps"):
        validate_pose_times(times, make_poses_from_vectors(ROW[1:] * np.arange(1, 5)[:, None]), "file")


def test_transposed_pose_is_refused():
    with pytest.raises(UserError, match="last column"):
        parse_pose_matrix(make_poses_from_vectors(ROW[None, 1:])[0].T.ravel(), "pose")


def test_poses_are_interpolated_but_not_across_gaps():
    quarter_turn = Rotation.from_euler("z", 90, degrees=True).as_quat()
    poses = make_poses_from_vectors(
        np.array([[0, 0, 0, 0, 0, 0, 1], [2, 0, 0, *quarter_turn], [9, 0, 0, *quarter_turn]])
    )

    halfway, in_gap = sample_poses(np.array([0, 0.1, 5]), poses, [0.05, 2], 0.08)

    np.testing.assert_allclose(halfway[:2], [[0.5**0.5, -(0.5**0.5), 0, 1], [0.5**0.5, 0.5**0.5, 0, 0]], atol=1e-12)
    assert in_gap is None


@pytest.mark.parametrize(
    ("axes", "right", "forward"),
    [
        ("opengl", (1, 0, 0), (0, 0, -1)),
        ("ros", (0, -1, 0), (1, 0, 0)),
        ("ned", (0, 1, 0), (1, 0, 0)),
        ("pytorch3d", (-1, 0, 0), (0, 0, 1)),
    ],
)
def test_identity_pose_looks_along_the_forward_axis_from_its_mount(axes, right, forward):
    (world_from_camera,) = PoseConvention(axes=axes, mount=[1, 2, 3]).convert_poses(np.eye(4))
    np.testing.assert_array_equal(world_from_camera[:3, [0, 2, 3]].T, [right, forward, (1, 2, 3)])


@given(SEEDS, *map(st.sampled_from, (list(BODY_FROM_CAMERA_ROTATIONS), DIRECTIONS, list(METRES_PER_UNIT))))
def test_converted_poses_are_rigid_and_can_be_restored(seed, axes, direction, units):
    stored_poses = make_poses_from_vectors(np.random.default_rng(seed).normal(size=(3, 7)))
    convention = PoseConvention(axes, direction, units, mount=ROW[1:])

    poses = convention.convert_poses(stored_poses)

    np.testing.assert_allclose(np.linalg.det(poses), 1)
    np.testing.assert_allclose(convention.restore_poses(poses), stored_poses, atol=1e-9)
