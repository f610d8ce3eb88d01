"""ROS 1 and ROS 2 bags, MCAP files, and the bags that the RealSense SDK records."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from scene4d.datamodules.indoor.formats import ros_messages, sequence
from scene4d.datamodules.indoor.formats.bag_files import CutOffMcap, list_storage_files
from scene4d.datamodules.indoor.formats.bag_sensors import find_transform, read_imu, read_right_camera
from scene4d.datamodules.indoor.formats.bag_topics import ImageTopic, open_bag, read_first_messages, read_messages
from scene4d.datamodules.indoor.formats.pairing import PAIRING_TOLERANCE, pair_by_time
from scene4d.datamodules.indoor.formats.transform_tree import TransformTree
from scene4d.datamodules.indoor.manifest import DepthCamera, FrameRecord, Manifest, ReaderOptions
from scene4d.io.pose_convention import PoseConvention
from scene4d.io.trajectory import make_poses_from_vectors
from scene4d.utils.errors import UserError, make_unknown_choice_error

SUFFIXES = (".bag", ".mcap", ".db3")
_IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
_TRANSFORM_TYPES = ("tf2_msgs/msg/TFMessage", "tf/msg/tfMessage")
_REGISTERED_NAME = "aligned_depth_to_colo|registered|depth_to_rgb"
# Each pattern narrows the choice of a topic, if any candidate matches it.
_COLOUR_PREFERENCES = ("colou?r|rgb", "rect", "^(?!.*compressed)")
_DEPTH_PREFERENCES = ("depth", _REGISTERED_NAME, "^(?!.*compressed)")
_MAX_PAIRING_TOLERANCE = 0.1  # seconds


def matches_path(path: Path) -> bool:
    is_bag_directory = (path / "metadata.yaml").is_file() or bool(
        list_storage_files(path) and not sequence.matches_path(path)
    )
    return is_bag_directory or (path.suffix.lower() in SUFFIXES and path.exists())


def read_manifest(path: Path, options: ReaderOptions) -> Manifest:
    with open_bag(path) as reader:
        first_images = read_first_messages(reader, _IMAGE_TYPES)
        depth_names = [name for name, message in first_images.items() if ros_messages.is_depth_message(message)]
        colour_names = [name for name in first_images if name not in depth_names]
        colour_name, depth_name, right_name = _choose_topics(path, options.topics, colour_names, depth_names)
        colour = ImageTopic(reader, path, colour_name)
        tree = _read_transform_tree(reader)
        records = [
            FrameRecord(f"message {index} of {colour.source}", str(index), time, partial(colour.read_image, index))
            for index, time in enumerate(colour.times.tolist())
        ]
        manifest = Manifest("ROS bag", records, colour.calibration, has_topics=True, is_sequential=True)
        if depth_name:
            depth = ImageTopic(reader, path, depth_name)
            for record, depth_index in zip(records, _pair_messages(colour, depth).tolist(), strict=True):
                record.read_depth = partial(depth.read_image, depth_index) if depth_index >= 0 else None
            manifest.depth_camera = _find_depth_camera(reader, colour, depth, tree, options)
            manifest.depth_scale = _read_realsense_depth_scale(reader)
            manifest.depth_scale_source = "file" if manifest.depth_scale else "layout"
        if right_name:
            right = ImageTopic(reader, path, right_name)
            manifest.right_camera = read_right_camera(colour, right, tree)
            for record, right_index in zip(records, _pair_messages(colour, right).tolist(), strict=True):
                record.read_right = partial(right.read_image, right_index) if right_index >= 0 else None
        if imu_name := options.topics.get("imu"):
            manifest.imu = read_imu(reader, imu_name, colour, tree)
        manifest.left_out += [
            f"{part} is cut off. Its first {part.whole_size:,} bytes hold whole chunks, and the rest is left out."
            for part in reader.paths
            if isinstance(part, CutOffMcap)
        ]
        manifest.unused_topics = sorted(first_images.keys() - {colour_name, depth_name, right_name})
    if world_frame := options.topics.get("world_frame"):
        poses = _look_up_poses(path, tree, "world_frame", world_frame, colour, options.pose_convention)
        for record, pose in zip(records, poses, strict=True):
            record.world_from_camera = pose
    if odometry_frame := options.topics.get("odometry_frame"):
        poses = _look_up_poses(path, tree, "odometry_frame", odometry_frame, colour, options.pose_convention)
        for record, pose in zip(records, poses, strict=True):
            record.odometry_from_camera = pose
    records.sort(key=lambda record: record.time)
    return manifest


def _choose_topics(
    path: Path, requested: Mapping[str, str | None], colour_names: list[str], depth_names: list[str]
) -> tuple[str, str | None, str | None]:
    """Return the colour topic, and either the depth topic or the right one of a stereo pair, if there is one."""
    if requested.get("right"):
        if requested.get("depth"):
            raise UserError(f"Set topics.depth={requested['depth']} or topics.right={requested['right']}, not both.")
        right_name = _choose_topic("right", requested, colour_names, ())
        colour_names = [name for name in colour_names if name != right_name]
        left_names = [name for name in colour_names if name.replace("left", "right") == right_name]
        colour_names = colour_names if requested.get("colour") else left_names or colour_names
        depth_name = None
    else:
        right_name = None
        depth_name = _choose_topic("depth", requested, depth_names, _DEPTH_PREFERENCES)
        match _narrow_topics(sorted(colour_names), _COLOUR_PREFERENCES):
            case [left, right] if left.replace("left", "right") == right and not (
                depth_name or requested.get("colour")
            ):
                return left, None, right
    colour_name = _choose_topic("colour", requested, colour_names, _COLOUR_PREFERENCES)
    if colour_name is None:
        raise UserError(f"{path} has no topic of colour images.")
    return colour_name, depth_name, right_name


def _narrow_topics(candidates: list[str], preferences: tuple[str, ...]) -> list[str]:
    for pattern in preferences:
        candidates = [name for name in candidates if re.search(pattern, name, re.IGNORECASE)] or candidates
    return candidates


def _choose_topic(
    kind: str, requested: Mapping[str, str | None], candidates: list[str], preferences: tuple[str, ...]
) -> str | None:
    if name := requested.get(kind):
        if name not in candidates:
            raise make_unknown_choice_error(f"{kind} topic", name, candidates)
        return name
    candidates = _narrow_topics(candidates, preferences)
    if len(candidates) > 1:
        raise UserError(f"The bag has several {kind} topics. Set topics.{kind}= to one of: {', '.join(candidates)}.")
    return candidates[0] if candidates else None


def _read_transform_tree(reader: Any) -> TransformTree:
    tree = TransformTree()
    for topic, info in reader.topics.items():
        if info.msgtype in _TRANSFORM_TYPES:
            for message in read_messages(reader, topic):
                for transform in message.transforms:
                    tree.add_transform(transform, is_static=topic.endswith("static"))
    return tree


def _pair_messages(colour: ImageTopic, depth: ImageTopic) -> np.ndarray:
    """Return the index of the depth message that belongs to each colour message, or -1."""
    if np.array_equal(colour.stamps, depth.stamps):
        return np.arange(len(colour.stamps))
    period = np.ptp(depth.times) / max(len(depth.times) - 1, 1)
    tolerance = float(np.clip(0.55 * period, PAIRING_TOLERANCE, _MAX_PAIRING_TOLERANCE))
    pairs_by_arrival = pair_by_time(colour.arrival_times, depth.arrival_times, tolerance)
    if not (colour.has_clock and depth.has_clock):
        return pairs_by_arrival
    pairs_by_stamp = pair_by_time(colour.stamps, depth.stamps, tolerance)
    # If few stamps match, each sensor has its own clock.
    min_pair_count = min(min(len(colour.stamps), len(depth.stamps)) / 2, (pairs_by_arrival >= 0).sum())
    return pairs_by_stamp if (pairs_by_stamp >= 0).sum() >= min_pair_count else pairs_by_arrival


def _find_depth_camera(
    reader: Any, colour: ImageTopic, depth: ImageTopic, tree: TransformTree, options: ReaderOptions
) -> DepthCamera | None:
    """Return the depth sensor's calibration, or None if the depth is registered to the colour images."""
    colour_from_depth = _find_depth_extrinsics(reader, colour, depth, tree)
    if options.depth_intrinsics:
        return DepthCamera(options.depth_intrinsics, np.eye(4) if colour_from_depth is None else colour_from_depth)
    is_coincident = colour_from_depth is not None and np.allclose(colour_from_depth, np.eye(4))
    if depth.calibration is None:
        is_named_registered = re.search(_REGISTERED_NAME, depth.name) or not (colour.frame_id and depth.frame_id)
        if is_coincident or (colour_from_depth is None and is_named_registered):
            return None
    elif _has_same_matrix(depth, colour) and (is_coincident or colour_from_depth is None):
        return None
    elif colour_from_depth is not None:
        if depth.calibration.is_fisheye:
            raise UserError(f"{depth.source} is from a fisheye lens of its own. Record a registered depth topic.")
        return DepthCamera(depth.calibration.intrinsics, colour_from_depth)
    missing = ["its camera_info"] if depth.calibration is None else []
    if colour_from_depth is None:
        missing.append(f"the transform from '{depth.frame_id}' to '{colour.frame_id}'")
    raise UserError(
        f"{depth.source} is not registered to the colour images, and the bag lacks {' and '.join(missing)}. Record a "
        "registered depth topic, or set depth_intrinsics=[fx,fy,cx,cy] (the colour camera's, if it is registered)."
    )


def _has_same_matrix(first: ImageTopic, second: ImageTopic) -> bool:
    if first.calibration is None or second.calibration is None:
        return False
    return first.calibration.intrinsics[:4] == second.calibration.intrinsics[:4]


def _find_depth_extrinsics(
    reader: Any, colour: ImageTopic, depth: ImageTopic, tree: TransformTree
) -> np.ndarray | None:
    """Return `colour_from_depth`, or None if the bag does not state it."""
    # The RealSense SDK stores each stream's stream_from_reference in a topic beside its images.
    sdk_vectors = {
        name.partition("/tf/")[0] + "/image/data": ros_messages.parse_transform(message)
        for name, message in read_first_messages(reader, ("geometry_msgs/msg/Transform",)).items()
    }
    if colour.name in sdk_vectors and depth.name in sdk_vectors:
        vectors = np.array([sdk_vectors[colour.name], sdk_vectors[depth.name]])
        colour_from_reference, depth_from_reference = make_poses_from_vectors(vectors)
        return colour_from_reference @ np.linalg.inv(depth_from_reference)
    return find_transform(tree, colour, depth.frame_id)


def _read_realsense_depth_scale(reader: Any) -> float | None:
    for name, message in read_first_messages(reader, ("std_msgs/msg/Float32",)).items():
        if re.search(r"/option/Depth.Units/value$", name) and message.data > 0:
            return round(1 / message.data, 2)
    return None


def _look_up_poses(
    path: Path, tree: TransformTree, key: str, world_frame: str, colour: ImageTopic, convention: PoseConvention
) -> list[np.ndarray | None]:
    if not tree.frame_ids:
        raise UserError(f"topics.{key}={world_frame} needs /tf, but {path} has none.")
    if world_frame.lstrip("/") not in tree.frame_ids:
        raise make_unknown_choice_error("frame of /tf", world_frame, tree.frame_ids)
    transforms = tree.look_up_transforms(world_frame, colour.frame_id, colour.times - convention.time_offset)
    if transforms is None:
        raise UserError(f"In {path}, /tf does not connect '{world_frame}' to the camera's frame '{colour.frame_id}'.")
    return [convention.convert_poses(pose)[0] if np.isfinite(pose).all() else None for pose in transforms]
