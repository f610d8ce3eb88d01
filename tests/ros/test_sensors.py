import dataclasses
import re
import time
from contextlib import suppress

import cv2
import numpy as np
import pytest
from cyclonedds.builtin import BuiltinDataReader, BuiltinTopicDcpsParticipant
from rosbags import rosbag2

from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3 import make_pose_from_twist
from scene4d.ros.dds import Participant
from scene4d.ros.sensors import FrameDecoder, SensorReader, SensorSettings
from scene4d.utils.errors import UserError
from tests.support.recordings import BagBuilder
from tests.support.ros_peer import DOMAIN_ID, RosPeer, wait_for

CAMERA = Camera.pinhole(40, 40, 15.5, 11.5, 32, 24)
IMAGE = np.full((24, 32, 3), (10, 20, 30), np.uint8)
DEPTH = np.full((24, 32), 2000, np.uint16)


@pytest.fixture
def participant():
    with Participant("scene4d", "/robot", DOMAIN_ID) as participant:
        yield participant


@pytest.fixture
def peer():
    peer = RosPeer(best_effort_topics=("/robot/rgb/image/compressed", "/robot/depth/image/compressedDepth"))
    yield peer
    peer.close()


def receive_capture(peer, reader, bag, path, *ignored_errors):
    """Play the bag in a loop, as a camera would, until the reader gives a capture."""
    with rosbag2.Reader(bag.write(path)) as bag_reader:
        messages = [(connection, content) for connection, _, content in bag_reader.messages()]

    def receive():
        reader.receive_messages()
        for message in messages:
            peer.play_message(*message, waits_for_subscriber=False)
        time.sleep(0.02)
        with suppress(*ignored_errors):
            return reader.take_capture()

    return wait_for(receive)


def make_bag(seconds, depth=DEPTH, depth_frame="rgb", depth_encoding="16UC1"):
    bag = BagBuilder("ros2")
    bag.add_camera_info("/rgb/camera_info", "rgb", CAMERA)
    bag.add_image("/rgb/image", "rgb", seconds, IMAGE, "rgb8")
    bag.add_image("/depth/image", depth_frame, seconds, depth, depth_encoding)
    return bag


def test_compressed_best_effort_topics_in_a_namespace_are_decoded(participant, peer, tmp_path):
    settings = SensorSettings("rgb/image/compressed", "depth/image/compressedDepth")
    bag = BagBuilder("ros2")
    bag.add_camera_info("/robot/rgb/camera_info", "rgb", CAMERA)
    bag.add_compressed_image(
        "/robot/rgb/image/compressed", "rgb", 5, cv2.imencode(".png", IMAGE[..., ::-1])[1], "bgr8; png"
    )
    content = bytes(12) + cv2.imencode(".png", DEPTH)[1].tobytes()
    bag.add_compressed_image("/robot/depth/image/compressedDepth", "rgb", 5, content, "16UC1; compressedDepth png")

    capture = receive_capture(peer, SensorReader(participant, settings), bag, tmp_path / "bag")

    frame = FrameDecoder(settings).decode_capture(capture)
    assert np.array_equal(frame.image, IMAGE)
    np.testing.assert_allclose(frame.depth, 2)
    assert frame.odometry_from_camera is None


def test_depth_of_another_frame_is_registered_once_its_transform_arrives(participant, peer, tmp_path):
    settings = SensorSettings("/rgb/image", "/depth/image")
    reader = SensorReader(participant, settings)
    bag = make_bag(5, np.float32(DEPTH / 1000), "depth", "32FC1")
    with pytest.raises(UserError, match="depth_registered=true"):
        receive_capture(peer, reader, bag, tmp_path / "first")

    bag.add_camera_info("/depth/camera_info", "depth", CAMERA)
    bag.add_transform("/tf_static", "rgb", "depth", make_pose_from_twist(np.array([0.3, 0, -0.5, 0, 0, 0])))
    capture = receive_capture(peer, reader, bag, tmp_path / "second", UserError)  # topics are discovered in any order

    depth = FrameDecoder(settings).decode_capture(capture).depth
    np.testing.assert_allclose(depth[:, 4:], 1.5)  # the left edge, x = -0.8 + 0.3 m, lies at column 15.5 - 13.3
    assert not depth[:, :2].any()


def test_slow_depth_is_paired_with_its_own_colour_image_and_not_the_newest(participant, peer, tmp_path):
    reader = SensorReader(participant, SensorSettings("/rgb/image", "/depth/image"))
    bag = make_bag(5)
    bag.add_image("/rgb/image", "rgb", 5, IMAGE, "rgb8")
    bag.messages[-1][1].header.stamp.nanosec = 33_000_000
    with rosbag2.Reader(bag.write(tmp_path / "bag")) as bag_reader:
        for connection, _, content in bag_reader.messages():
            peer.play_message(connection, content)
    wait_for(lambda: reader.receive_messages() or reader.received_count == 2)
    time.sleep(0.2)  # as while the tracker is busy, so that no nearer depth image is awaited

    assert wait_for(lambda: reader.receive_messages() or reader.take_capture()).stamp == 5


def test_invalid_images_are_refused_and_a_clock_reset_keeps_time_increasing(participant, peer, tmp_path):
    settings = SensorSettings("/rgb/image", "/depth/image")
    capture = receive_capture(peer, SensorReader(participant, settings), make_bag(500), tmp_path / "bag")
    decoder = FrameDecoder(settings)
    first = decoder.decode_capture(capture)
    for changes, message in (
        ({"encoding": "rgb8"}, "topics.depth must carry depth"),
        ({"height": 25}, "do not fit"),
        ({"width": 16}, "shapes have changed"),
    ):
        with pytest.raises(UserError, match=message):
            decoder.decode_capture(capture._replace(depth=dataclasses.replace(capture.depth, **changes)))
    second, third = (decoder.decode_capture(capture._replace(stamp=stamp)) for stamp in (7.0, 7.5))
    assert (second.index, third.index) == (1, 2)
    assert first.time < second.time == third.time - 0.5


def test_default_discovery_announces_only_loopback(participant, peer):
    reader = BuiltinDataReader(peer.participant, BuiltinTopicDcpsParticipant)
    nodes = wait_for(lambda: [each for each in reader.read(10) if b"enclave" in repr(each.qos).encode()])
    addresses = re.findall(r"udp/([^:]+):", repr(nodes[0].qos))
    assert set(addresses) == {"127.0.0.1"}
