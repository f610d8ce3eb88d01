"""`scene4d ros2` in this process, fed from a bag through UDP on loopback."""

import dataclasses
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from rosbags import rosbag2
from scipy.spatial import KDTree

from benchmarks.freeocc.room_surfaces import compute_shape_distances
from scene4d.datamodules.generated.room import CLASSES, Room
from scene4d.experiments.commands import ros2
from scene4d.freeocc import Mapper
from scene4d.freeocc.semantics.saved import LabelImages
from scene4d.freeocc.storage import load_map
from scene4d.geometry.se3 import make_pose_from_twist, transform_points
from scene4d.io.trajectory import read_trajectory
from scene4d.ros.sensors import SensorReader
from scene4d.utils.signals import request_stop
from tests.support import ros_peer
from tests.support.in_process import get_error_message, run_command
from tests.support.recordings import BagBuilder
from tests.support.ros_peer import DOMAIN_ID, RosPeer, convert_to_matrix, wait_for

ROOM = Room(seed=3, frames=240, width=200)
FLOOR_Z = float(ROOM.scene[0, 2] + ROOM.scene[0, 5])
FRAME_COUNT = 12
FIRST_STAMP = 100
BASE_FROM_CAMERA = np.array([[0, 0, 1, 0.1], [-1, 0, 0, 0], [0, -1, 0, 0.2], [0, 0, 0, 1]])
NODE_ARGUMENTS = (
    "ros2",
    f"domain_id={DOMAIN_ID}",
    "topics.colour=/rgb/image",
    "topics.depth=/depth/image",
    "device=cpu",
)
get_frame = cache(ROOM.__getitem__)


class RoomLabels(LabelImages):
    def segment(self, frame):
        return super().segment(dataclasses.replace(frame, labels=get_frame(round(frame.time) - FIRST_STAMP).labels))


def get_odometry(index, drift):
    """Return `odom_from_base`, with z = 0 on the floor and an error of `drift` metres and radians per frame."""
    odom_from_room = make_pose_from_twist(np.array([5 + drift * index, -3, -FLOOR_Z, 0, 0, 1 + drift * index]))
    return odom_from_room @ ROOM.poses[index] @ np.linalg.inv(BASE_FROM_CAMERA)


def write_bag(path, indices, drift=0.0, has_odometry=True):
    bag = BagBuilder("ros2")
    bag.add_transform("/tf_static", "base", "camera", BASE_FROM_CAMERA)
    for index in indices:
        frame = get_frame(index)
        if has_odometry:
            bag.add_transform("/tf", "odom", "base", get_odometry(index, drift), FIRST_STAMP + index)
        bag.add_camera_info("/rgb/camera_info", "camera", ROOM.camera)
        bag.add_image("/rgb/image", "camera", FIRST_STAMP + index, frame.image, "rgb8")
        bag.add_image("/depth/image", "camera", FIRST_STAMP + index, np.uint16(frame.depth * 1000 + 0.5), "16UC1")
    return bag.write(path)


class Session:
    """Runs the command, and a function of this object on another thread, whose end stops the command."""

    def __init__(self, monkeypatch):
        self.added_frames = []
        self.may_track = threading.Event()
        self.may_track.set()
        self.peer = None
        add = Mapper.add

        def record_frame(mapper, frame, **options):
            self.may_track.wait()
            add(mapper, frame, **options)
            self.added_frames.append(frame)

        monkeypatch.setattr(Mapper, "add", record_frame)

    def run(self, script, *arguments, out, best_effort_topics=()):
        def run_script():
            try:
                return script()
            finally:
                self.may_track.set()
                request_stop()

        self.added_frames.clear()
        self.peer = RosPeer(best_effort_topics)
        self.transforms = self.peer.subscribe("/tf", ros_peer.TFMessage)
        try:
            with ThreadPoolExecutor(1) as executor:
                result = executor.submit(run_script)
                metrics = run_command(*NODE_ARGUMENTS, *arguments, out=out)["metrics"]
                return metrics, result.result()
        finally:
            self.peer.close()

    def play_bag(self, path, waits_for_frames=True):
        with rosbag2.Reader(path) as reader:
            for connection, _, content in reader.messages():
                count = len(self.added_frames)
                self.peer.play_message(connection, content)
                if waits_for_frames and connection.topic.startswith("/depth/image"):
                    wait_for(lambda count=count: len(self.added_frames) > count)

    def wait_for_map_transform(self, min_stamp):
        def find_transform():
            messages = self.transforms.take(1000)
            transforms = [each for message in messages for each in message.transforms if each.header.frame_id == "map"]
            return next((each for each in transforms[::-1] if each.header.stamp.sec >= min_stamp), None)

        stamped = wait_for(find_transform)
        return stamped.child_frame_id, convert_to_matrix(stamped.transform.translation, stamped.transform.rotation)

    def wait_for_grid(self, min_stamp):
        grids = self.peer.subscribe("/map", ros_peer.OccupancyGrid, is_latched=True)
        return wait_for(lambda: [grid for grid in grids.take() if grid.header.stamp.sec >= min_stamp])[0]

    def query(self, text):
        answers = self.peer.subscribe("/scene4d/answer", ros_peer.String)
        messages = []
        while not messages:  # the answer is volatile, so it is lost until the node has discovered this reader
            self.peer.publish("/scene4d/query", ros_peer.String(text))
            messages = list(itertools.islice(answers.take_iter(timeout=2 * 10**9), 1))
        return json.loads(messages[0].data)


@pytest.fixture(scope="module")
def first_visit(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first_visit")
    bag = write_bag(directory / "bag", range(FRAME_COUNT), drift=0.002)
    last_stamp = FIRST_STAMP + FRAME_COUNT - 1
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(ros2, "build_semantics", lambda *_, **__: RoomLabels(names=CLASSES))
        session = Session(monkeypatch)

        def script():
            goals = session.peer.subscribe("/scene4d/goal", ros_peer.PoseStamped)
            session.play_bag(bag)
            grid = session.wait_for_grid(last_stamp)
            objects = session.peer.subscribe("/scene4d/objects", ros_peer.String, is_latched=True)
            answer = session.query("table")
            odometry = BagBuilder("ros2")  # the robot stands still, and its odometry goes on
            odometry.add_transform("/tf", "odom", "base", get_odometry(FRAME_COUNT - 1, 0.002), last_stamp + 1)
            session.play_bag(odometry.write(directory / "odometry"))
            return {
                "grid": grid,
                "answer": answer,
                "goal": wait_for(goals.take)[0],
                "objects": json.loads(wait_for(objects.take)[0].data)["objects"],
                "long answer": session.query("x" * 2000),
                "transform": session.wait_for_map_transform(last_stamp + 1),
            }

        metrics, results = session.run(script, "mapper.update.steps=0", "publish_interval=0.2", out=directory / "map")
    map_from_room = read_trajectory(directory / "map/trajectory.txt")[1][0] @ np.linalg.inv(ROOM.poses[0])
    return results | {"metrics": metrics, "directory": directory / "map", "map_from_room": map_from_room}


def test_map_to_odom_cancels_the_drift_in_a_frame_with_the_floor_at_0(first_visit):
    child_frame, map_from_odom = first_visit["transform"]
    map_from_room = first_visit["map_from_room"]
    actual = map_from_odom @ get_odometry(FRAME_COUNT - 1, 0.002) @ BASE_FROM_CAMERA
    assert child_frame == "odom"
    np.testing.assert_allclose(map_from_room[2], [0, 0, 1, -FLOOR_Z], atol=0.015)
    np.testing.assert_allclose(actual, map_from_room @ ROOM.poses[FRAME_COUNT - 1], atol=0.015)
    assert first_visit["metrics"]["trajectory/tracked"] == 1


def test_grid_shows_the_room(first_visit):
    grid = first_visit["grid"]
    cells = np.reshape(grid.data, (grid.info.height, grid.info.width))
    origin = np.array([grid.info.origin.position.x, grid.info.origin.position.y])
    path = read_trajectory(first_visit["directory"] / "trajectory.txt")[1][:, :2, 3]
    distances = {}
    for value in (0, 100):
        centres = (np.argwhere(cells == value)[:, ::-1] + 0.5) * grid.info.resolution + origin
        centres = centres[KDTree(path).query(centres)[0] > 0.35]  # the generated camera flies over unseen furniture
        columns = [np.pad(centres, ((0, 0), (0, 1)), constant_values=z) for z in np.arange(0.12, 1.5, 0.05)]
        points = transform_points(np.linalg.inv(first_visit["map_from_room"]), np.concatenate(columns))
        distances[value] = compute_shape_distances(ROOM.scene[1:], points).min(0).reshape(len(columns), -1).min(0)
    assert grid.header.frame_id == "map"
    assert set(np.unique(cells)) == {-1, 0, 100}
    assert (distances[100] < 0.06).mean() > 0.98
    assert (distances[0] > -0.02).mean() > 0.98


def test_query_gives_the_listed_object_and_a_goal_that_faces_it(first_visit):
    table_top = transform_points(first_visit["map_from_room"], ROOM.scene[-19:-18, :3].astype(float))[0]
    instance = first_visit["answer"]["instances"][0]
    assert np.linalg.norm(instance["position"] - table_top) < 0.4
    assert any(
        row["label"] == "table" and np.linalg.norm(row["position"] - table_top) < 0.5 for row in first_visit["objects"]
    )
    map_from_goal = convert_to_matrix(first_visit["goal"].pose.position, first_visit["goal"].pose.orientation)
    ahead, left, _, _ = np.linalg.solve(map_from_goal, [*table_top, 1])
    assert 0.6 < ahead < 2
    assert abs(left) < 0.3
    assert "at most 1000 characters" in first_visit["long answer"]["error"]


def test_saved_map_is_in_the_published_frame_and_is_not_overwritten(first_visit):
    directory = first_visit["directory"]
    assert load_map(directory, "cpu").is_floor_aligned
    assert (directory / "nav2.yaml").exists()
    (directory / "done").unlink()  # as after a crash
    message = get_error_message(*NODE_ARGUMENTS, "mapper.update.steps=0", "publish_interval=0.2", f"out={directory}")
    assert "cannot be resumed" in message


@pytest.mark.parametrize("read_only", [True, False])
def test_second_visit_without_odometry_is_localised_in_the_saved_frame(first_visit, tmp_path, monkeypatch, read_only):
    map_path = first_visit["directory"] / "map.safetensors"
    content = map_path.read_bytes()
    bag = write_bag(tmp_path / "bag", range(3, 14), has_odometry=False)  # SLAM publishes from its tenth frame
    session = Session(monkeypatch)

    def script():
        session.wait_for_grid(0)  # the saved map is published before any frame arrives
        session.play_bag(bag)
        return session.wait_for_map_transform(FIRST_STAMP + 13)

    _, (child_frame, map_from_base) = session.run(
        script,
        f"map={map_path}",
        f"mapper.read_only={read_only}",
        *(() if read_only else ("semantics=none",)),
        out=tmp_path / "out",
    )

    assert child_frame == "base"
    np.testing.assert_allclose(
        map_from_base @ BASE_FROM_CAMERA, first_visit["map_from_room"] @ ROOM.poses[13], atol=0.03
    )
    assert map_path.read_bytes() == content
    assert (tmp_path / "out/map.safetensors").exists() != read_only


def test_frames_that_arrive_during_tracking_are_dropped_for_the_newest(tmp_path, monkeypatch):
    bags = [write_bag(tmp_path / name, indices) for name, indices in (("first", [0]), ("burst", range(1, 8)))]
    session = Session(monkeypatch)
    received_counts = []
    receive_messages = SensorReader.receive_messages

    def count_messages(reader):
        receive_messages(reader)
        received_counts.append(reader.received_count)

    monkeypatch.setattr(SensorReader, "receive_messages", count_messages)

    def script():
        session.play_bag(bags[0])
        session.may_track.clear()
        session.play_bag(bags[1], waits_for_frames=False)
        wait_for(lambda: received_counts[-1] == 8)
        session.may_track.set()
        wait_for(lambda: session.added_frames[-1].time == FIRST_STAMP + 7)

    metrics, _ = session.run(script, "slam=given", "semantics=none", "mapper.update.steps=0", out=tmp_path / "out")

    assert metrics["ros/dropped_frames"] >= 4
    assert metrics["ros/dropped_frames"] + metrics["ros/mapped_frames"] == 8
    assert [frame.index for frame in session.added_frames] == list(range(len(session.added_frames)))


def test_node_without_input_names_the_missing_topic(tmp_path):
    message = get_error_message(*NODE_ARGUMENTS, "semantics=none", "duration=0.05", f"out={tmp_path}")
    assert "No image has arrived on /rgb/image" in message


@pytest.mark.parametrize(
    ("argument", "message"),
    [("frames.odom=map", "must differ"), ("topics.colour=a-b", "topics.colour"), ("mode=mono", "needs depth")],
)
def test_invalid_settings_are_named(argument, message):
    assert message in get_error_message("ros2", argument)
