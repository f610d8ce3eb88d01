from contextlib import nullcontext, suppress

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scene4d.datamodules.generated import raycast
from scene4d.datamodules.generated.room import Room
from scene4d.datamodules.indoor.checks.recording_check import check_recording
from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.geometry.cameras import Camera
from scene4d.io.pose_convention import PoseConvention
from scene4d.io.trajectory import make_poses_from_vectors
from scene4d.utils.errors import UserError
from tests.support.recordings import BODY_FROM_OPTICAL, BagBuilder, get_walk, render_frames

ROOM = Room(0, frames=4, width=96)
DEPTH_CAMERA = Camera.pinhole(60, 60, 52, 41, 104, 80)
COLOUR_FROM_DEPTH, BASE_FROM_COLOUR = make_poses_from_vectors(
    np.array([[0.08, 0.01, 0, 0.01, 0.03, 0.02, 1], [0.1, 0, 0.5, 1, -1, 1, -1]])
)


def encode_png(image):
    return cv2.imencode(".png", image)[1].tobytes()


def write_robot_bag(
    path, kind="ros1", is_compressed=False, has_tf=True, has_depth_info=True, colour_namespaces=("/camera/color",)
):
    """Write the room as a robot records it: depth from a second camera, and poses in a tree of transforms."""
    bag = BagBuilder(kind)
    for namespace in colour_namespaces:
        bag.add_camera_info(f"{namespace}/camera_info", "colour", ROOM.camera)
    if has_depth_info:
        bag.add_camera_info("/camera/depth/camera_info", "depth", DEPTH_CAMERA)
    if has_tf:
        bag.add_transform("/tf_static", "base", "colour", BASE_FROM_COLOUR)
        bag.add_transform("/tf_static", "base", "depth", BASE_FROM_COLOUR @ COLOUR_FROM_DEPTH)
    for frame in ROOM:
        seconds = 100 + frame.index
        bgr = frame.image[..., ::-1].copy()
        for topic in (f"{namespace}/image_raw" for namespace in colour_namespaces):
            if is_compressed:
                bag.add_compressed_image(topic, "colour", seconds, encode_png(bgr), "bgr8; png")
            else:
                bag.add_image(topic, "colour", seconds, bgr, "bgr8")
        world_from_depth = frame.world_from_camera @ COLOUR_FROM_DEPTH
        depth = np.uint16(
            1000 * raycast.cast_rays(ROOM.scene, world_from_depth, DEPTH_CAMERA.compute_rays().numpy()).distance
        )
        if frame.index != 2 and is_compressed:
            content = bytes(12) + encode_png(depth)
            bag.add_compressed_image("/camera/depth/image_raw", "depth", seconds, content, "16UC1; compressedDepth png")
        elif frame.index != 2:
            bag.add_image("/camera/depth/image_raw", "depth", seconds, depth, "16UC1")
        if has_tf:
            bag.add_transform("/tf", "odom", "base", frame.world_from_camera @ np.linalg.inv(BASE_FROM_COLOUR), seconds)
    return bag.write(path)


def write_numbered_bag(path, colour_messages, depth_messages, arrival_interval_ns=10**8):
    """Write messages (stamp in seconds, number) whose pixels show their number."""
    bag = BagBuilder()
    bag.add_camera_info("/color/camera_info", "camera", Camera.pinhole(16, 16, 7.5, 5.5, 16, 12))
    for (colour_stamp, colour_number), (depth_stamp, depth_number) in zip(colour_messages, depth_messages, strict=True):
        bag.add_image("/color/image", "camera", colour_stamp, np.full((12, 16, 3), colour_number, np.uint8), "rgb8")
        bag.add_image("/depth/image", "camera", depth_stamp, np.full((12, 16), 1000 + depth_number, np.uint16), "16UC1")
    return bag.write(path, arrival_interval_ns)


def read_numbers(path):
    return [(frame.image[0, 0, 0], round(1000 * frame.depth[0, 0]) - 1000) for frame in open_recording(path)]


@pytest.mark.parametrize(("kind", "is_compressed"), [("ros1", False), ("ros2", False), ("mcap", True)])
def test_bag_gives_registered_depth_and_poses(tmp_path, kind, is_compressed):
    path = write_robot_bag(tmp_path / ("walk.bag" if kind == "ros1" else "walk"), kind, is_compressed)

    recording = open_recording(path, topics={"world_frame": "odom"})

    assert recording.times == [100, 101, 102, 103]
    for actual, expected in zip([*recording, recording[1]], [*ROOM, ROOM[1]], strict=True):
        np.testing.assert_array_equal(actual.image, expected.image)
        np.testing.assert_allclose(actual.world_from_camera, expected.world_from_camera, atol=1e-9)
        if actual.index == 2:
            assert actual.depth is None
        else:
            assert (np.abs(actual.depth / expected.depth - 1) < 0.03).mean() > 0.88


def test_ambiguous_or_damaged_bag_is_refused(tmp_path):
    path = write_robot_bag(tmp_path / "two.bag", colour_namespaces=("/left/color", "/right/color"))
    with pytest.raises(UserError, match=r"topics\.colour="):
        open_recording(path)
    assert not open_recording(path, topics={"colour": "/left/color/image_raw"}).poses
    with pytest.raises(UserError, match="odom"):
        open_recording(path, topics={"colour": "/left/color/image_raw", "world_frame": "map"})
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(UserError, match=r"Cannot read the bag .*two\.bag"):
        open_recording(path)


@pytest.mark.parametrize(
    ("has_tf", "has_depth_info", "message"),
    [
        (False, True, "lacks the transform from 'depth' to 'colour'"),
        (True, False, r"lacks its camera_info\."),
        (False, False, "lacks its camera_info and the transform"),
    ],
)
def test_unregistered_depth_without_calibration_is_refused(tmp_path, has_tf, has_depth_info, message):
    path = write_robot_bag(tmp_path / "walk.bag", has_tf=has_tf, has_depth_info=has_depth_info)
    with pytest.raises(UserError, match=message):
        open_recording(path)


def test_depth_intrinsics_replace_missing_camera_info(tmp_path):
    path = write_robot_bag(tmp_path / "walk.bag", has_depth_info=False)
    frame = open_recording(path, depth_intrinsics=[60, 60, 52, 41])[0]
    assert (np.abs(frame.depth / ROOM[0].depth - 1) < 0.03).mean() > 0.88


def test_jpeg_depth_is_refused(tmp_path):
    bag = BagBuilder()
    bag.add_camera_info("/color/camera_info", "camera", ROOM.camera)
    bag.add_image("/color/image", "camera", 1, ROOM[0].image, "rgb8")
    content = cv2.imencode(".jpg", np.uint8(50 * ROOM[0].depth))[1].tobytes()
    bag.add_compressed_image("/depth/image/compressed", "camera", 1, content, "16UC1; jpeg compressed mono8")
    with pytest.raises(UserError, match="compressed to 8 bits"):
        open_recording(bag.write(tmp_path / "walk.bag"))


@pytest.mark.parametrize(
    ("colour_order", "depth_order"), [((0, 2, 1, 3, 4), range(5)), (range(5), (1, 0, 2, 4, 3)), ((4, 3, 2, 1, 0),) * 2]
)
def test_messages_out_of_order_are_paired_and_sorted_by_stamp(tmp_path, colour_order, depth_order):
    colour_messages, depth_messages = (
        [(10 + number, number) for number in order] for order in (colour_order, depth_order)
    )
    path = write_numbered_bag(tmp_path / "walk.bag", colour_messages, depth_messages)
    assert read_numbers(path) == [(number, number) for number in range(5)]


@pytest.mark.parametrize(
    ("stamps", "arrival_interval_ns"), [((7, 7, 7, 8, 8, 8), 10**8), ((0,) * 6, 10**8), (range(1, 7), 0)]
)
def test_duplicate_stamps_or_arrival_times_keep_each_frames_own_depth(tmp_path, stamps, arrival_interval_ns):
    messages = list(zip(stamps, range(6), strict=True))
    path = write_numbered_bag(tmp_path / "walk.bag", messages, messages, arrival_interval_ns)
    assert read_numbers(path) == [(number, number) for number in range(6)]


def test_images_in_a_body_frame_need_ros_axes(tmp_path):
    frames = get_walk()
    bag = BagBuilder()
    bag.add_camera_info("/color/camera_info", "camera_link", frames[0].camera)
    for seconds, frame in enumerate(frames, 1):
        bag.add_image("/color/image", "camera_link", seconds, frame.image, "rgb8")
        bag.add_image("/depth/image", "camera_link", seconds, frame.depth, "32FC1")
        bag.add_transform("/tf", "map", "camera_link", frame.world_from_camera @ BODY_FROM_OPTICAL.T, seconds)
    path = bag.write(tmp_path / "walk.bag")
    topics = {"world_frame": "map"}

    with pytest.raises(UserError, match=r"Set poses\.axes=ros, which fits"):
        check_recording(open_recording(path, topics=topics, check=False), requires_poses=True)

    recording = open_recording(path, topics=topics, poses=PoseConvention(axes="ros"))
    np.testing.assert_allclose(recording.poses[5], frames[5].world_from_camera, atol=1e-9)


def write_split_bag(directory, kind, numbers_by_file):
    """Write the storage files that a killed recorder leaves, without metadata.yaml."""
    directory.mkdir()
    for file_index, numbers in numbers_by_file.items():
        bag = BagBuilder(kind)
        bag.add_camera_info("/color/camera_info", "camera", Camera.pinhole(16, 16, 7.5, 5.5, 16, 12))
        for number in numbers:
            bag.add_image("/color/image", "camera", 1 + number, np.full((12, 16, 3), number, np.uint8), "rgb8")
            bag.add_image("/depth/image", "camera", 1 + number, np.full((12, 16), 1000 + number, np.uint16), "16UC1")
        part_directory = directory.with_name(f"part_{file_index}")
        bag.write(part_directory, start_ns=10**11 * (1 + file_index))
        (path,) = part_directory.glob("part_*")
        path.rename(directory / f"walk_{file_index}{path.suffix}")
    return directory


@pytest.mark.parametrize("kind", ["ros2", "mcap"])
def test_directory_without_metadata_gives_all_its_files(tmp_path, kind):
    directory = write_split_bag(tmp_path / "walk", kind, {2: [0, 1], 10: [2, 3]})
    assert read_numbers(directory) == [(number, number) for number in range(4)]


def test_cut_off_mcap_gives_its_whole_chunks(tmp_path):
    bag = BagBuilder("mcap")
    bag.add_camera_info("/color/camera_info", "camera", Camera.pinhole(400, 400, 319.5, 239.5, 640, 480))
    for number in range(6):  # a chunk is closed after 1 MiB, so each holds two images
        bag.add_image("/color/image", "camera", 1 + number, np.full((480, 640, 3), number, np.uint8), "rgb8")
    path = bag.write(tmp_path / "walk")
    content = path.read_bytes()

    @given(st.integers(0, len(content) - 1) | st.integers(len(content) - 900, len(content) - 1), st.booleans())
    def read_cut_off_bag(size, is_directory):
        path.write_bytes(content[:size])
        expected_count = 2 * int(size // (2 * 480 * (3 * 640 + 4) + 1500))
        with nullcontext() if expected_count else suppress(UserError):
            recording = open_recording(path.parent if is_directory else path, check=False)
            assert len(recording) >= expected_count
            assert [frame.image[0, 0, 0] for frame in recording] == list(range(len(recording)))
            assert "is cut off" in recording.manifest.left_out[0]

    read_cut_off_bag()


def test_fisheye_image_and_its_registered_depth_are_undistorted(tmp_path):
    camera = Camera.pinhole(60, 60, 63.5, 47.5, 128, 96)
    normalised = (np.indices((96, 128))[::-1].transpose(1, 2, 0) - [63.5, 47.5]) / 60
    radii = np.linalg.norm(normalised, axis=2, keepdims=True)
    angles = np.interp(radii, (grid := np.linspace(0, 1.5, 999)) * (1 + 0.05 * grid**2), grid)
    rays = np.float32(np.dstack([normalised / radii * np.tan(angles), np.ones((96, 128))]))
    pose = get_walk()[0].world_from_camera
    (stored,) = render_frames(camera, [pose], rays)
    bag = BagBuilder()
    bag.add_camera_info("/color/camera_info", "camera", camera, "equidistant", (0.05, 0, 0, 0, 0))
    bag.add_image("/color/image", "camera", 1, stored.image, "rgb8")
    bag.add_image("/depth/image", "camera", 1, stored.depth, "32FC1")

    (frame,) = open_recording(bag.write(tmp_path / "walk.bag"), check=False)

    assert (np.abs(frame.depth / render_frames(frame.camera, [pose])[0].depth - 1) < 0.03).mean() > 0.9


@pytest.mark.parametrize("has_projection", [True, False])
def test_stereo_topics_give_depth_with_odometry_and_imu(tmp_path, has_projection):
    left = get_walk()[0]
    left_from_right = make_poses_from_vectors(np.array([[0.2, 0, 0, 0, 0, 0, 1]]))[0]
    (right,) = render_frames(left.camera, [left.world_from_camera @ left_from_right])
    bag = BagBuilder()
    for name, frame, baseline in (("left", left, 0.0), ("right", right, 0.2)):
        bag.add_camera_info(f"/{name}/camera_info", name, frame.camera, baseline=baseline if has_projection else None)
        bag.add_image(f"/{name}/image_raw", name, 5, frame.image, "rgb8")
    bag.add_transform("/tf_static", "left", "right", np.eye(4) if has_projection else left_from_right)
    bag.add_transform("/tf_static", "imu", "left", BODY_FROM_OPTICAL)
    bag.add_transform("/tf", "odom", "imu", left.world_from_camera @ BODY_FROM_OPTICAL.T, 5)
    for seconds in (3, 4, 6, 7):
        bag.add_imu("/imu", "imu", seconds, (0.0, 0.0, 9.8))

    (frame,) = open_recording(bag.write(tmp_path / "walk.bag"), topics={"imu": "/imu", "odometry_frame": "odom"})

    assert np.median(frame.depth / left.depth) == pytest.approx(1, abs=0.02)
    np.testing.assert_allclose(frame.odometry_from_camera, left.world_from_camera, atol=1e-9)
    assert frame.world_from_camera is None
    assert frame.imu.times.tolist() == frame.imu.angular_velocity[:, 2].tolist() == [4, 6]
    np.testing.assert_allclose(frame.imu.camera_from_imu[:3, :3] @ frame.imu.acceleration[0], [0, -9.8, 0], atol=1e-9)


def test_imu_turns_an_upside_down_camera_upright(tmp_path):
    bag = BagBuilder()
    bag.add_camera_info("/color/camera_info", "camera", ROOM.camera)
    bag.add_image("/color/image", "camera", 1, ROOM[0].image[::-1, ::-1].copy(), "rgb8")
    bag.add_imu("/imu", "camera", 1, (0.0, 9.8, 0.0))

    (frame,) = open_recording(bag.write(tmp_path / "walk.bag"), topics={"imu": "/imu"})

    np.testing.assert_array_equal(frame.image, ROOM[0].image)


def test_realsense_bag_has_the_calibration_that_its_sdk_reports(real_data):
    recording = open_recording(real_data / "indoor/formats/realsense_d435.bag")

    expected_first_row = [0.9998633, -0.0103100, 0.0129259, 0.0143113]  # get_extrinsics_to, from depth to colour
    np.testing.assert_allclose(recording.depth_camera.colour_from_depth[0], expected_first_row, atol=1e-6)
    (frame,) = recording
    assert frame.camera.intrinsics[0] == pytest.approx(613.2, abs=0.1)
    assert (frame.depth > 0).mean() > 0.95
