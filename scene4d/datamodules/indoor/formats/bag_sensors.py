"""A bag's further sensors: the right camera of a stereo pair, and an IMU."""

from typing import Any

import numpy as np

from scene4d.datamodules.indoor.formats import ros_messages
from scene4d.datamodules.indoor.formats.bag_topics import ImageTopic, read_messages
from scene4d.datamodules.indoor.formats.transform_tree import TransformTree
from scene4d.datamodules.indoor.manifest import RightCamera
from scene4d.io.indoor import ImuSamples
from scene4d.utils.errors import UserError, make_unknown_choice_error

_IMU_TYPE = "sensor_msgs/msg/Imu"


def read_right_camera(left: ImageTopic, right: ImageTopic, tree: TransformTree) -> RightCamera:
    """Return the calibration from the stereo fields of `camera_info`, or else from the transform between the frames."""
    if left.calibration is None or right.calibration is None:
        raise UserError(f"The stereo pair {left.name} and {right.source} needs a camera_info for each camera.")
    if left.is_rectified != right.is_rectified:
        raise UserError(f"Of the stereo pair {left.name} and {right.source}, both or neither must be rectified.")
    if baseline := ros_messages.parse_stereo_baseline(right.info):
        camera = RightCamera.from_baseline(right.calibration, baseline)
        if not left.is_rectified:
            left_rotation, right_rotation = (
                ros_messages.parse_rectifying_rotation(topic.info) for topic in (left, right)
            )
            camera.left_from_right = left_rotation.T @ camera.left_from_right @ right_rotation
        return camera
    left_from_right = find_transform(tree, left, right.frame_id)
    if left_from_right is None or left.frame_id == right.frame_id:
        raise UserError(
            f"The bag does not state where the camera of {right.source} is: its camera_info has no baseline in P, and "
            f"/tf does not connect '{right.frame_id}' to '{left.frame_id}'. Set topics.colour={left.name} mode=mono."
        )
    if left.is_rectified:
        return RightCamera.from_baseline(right.calibration, left_from_right[0, 3])
    return RightCamera(right.calibration, left_from_right)


def read_imu(reader: Any, topic: str, colour: ImageTopic, tree: TransformTree) -> ImuSamples:
    topics = [name for name, info in reader.topics.items() if info.msgtype == _IMU_TYPE and info.msgcount]
    if topic not in topics:
        raise make_unknown_choice_error("imu topic", topic, topics or ["null"])
    rows = []
    for message in read_messages(reader, topic):
        vectors = (message.angular_velocity, message.linear_acceleration)
        rows.append(
            [ros_messages.get_stamp_seconds(message), *(getattr(each, axis) for each in vectors for axis in "xyz")]
        )
    frame_id = message.header.frame_id.lstrip("/")
    camera_from_imu = find_transform(tree, colour, frame_id)
    if camera_from_imu is None:
        raise UserError(f"topics.imu={topic} needs a transform from '{frame_id}' to '{colour.frame_id}' in /tf_static.")
    table = np.array(rows)
    table = table[np.isfinite(table).all(1)]
    table = table[np.unique(table[:, 0], return_index=True)[1]]
    if not (
        colour.has_clock and len(table) and table[0, 0] <= colour.times.max() and table[-1, 0] >= colour.times.min()
    ):
        raise UserError(f"The stamps of topics.imu={topic} are not on the clock of {colour.source}.")
    return ImuSamples(table[:, 0], table[:, 1:4], table[:, 4:], camera_from_imu)


def find_transform(tree: TransformTree, camera: ImageTopic, frame_id: str) -> np.ndarray | None:
    """Return the pose of `frame_id` in the camera's frame, at the first image for which it is known."""
    transforms = tree.look_up_transforms(camera.frame_id, frame_id, camera.times)
    return None if transforms is None else next((pose for pose in transforms if np.isfinite(pose).all()), None)
