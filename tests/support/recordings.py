"""Indoor recordings for tests: generated camera paths, and writers of directories and bags."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation

from scene4d.datamodules.generated import raycast
from scene4d.datamodules.generated.room import Room
from scene4d.datamodules.indoor.manifest import Calibration, FrameRecord, Manifest
from scene4d.datamodules.indoor.recording_reader import Recording
from scene4d.io.indoor import Frame

BODY_FROM_OPTICAL = np.array([[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])  # REP 103


@cache
def get_walk():
    """Return 16 frames of a hand-held walk through a generated room, about 12 cm and 5 degrees apart."""
    room = Room(seed=3, frames=80, width=256)
    return renumber_frames(room[index] for index in range(18, 34))


def render_path(make_pose, frame_count=12):
    """Render the generated room from `make_pose(progress)`, which returns (x, y, z, yaw, downward pitch)."""
    room = Room(seed=3, frames=frame_count, width=256)
    for index in range(frame_count):
        *position, yaw, pitch = make_pose(index / frame_count)
        world_from_body = np.eye(4)
        world_from_body[:3, :3] = Rotation.from_euler("ZY", [yaw, pitch]).as_matrix()
        world_from_body[:3, 3] = position
        room.poses[index] = world_from_body @ BODY_FROM_OPTICAL
    return renumber_frames(room)


def render_frames(camera, poses, rays=None):
    """Render the room of `get_walk` with any camera. `rays` replace the camera's, for a lens with distortion."""
    scene = Room(seed=3, frames=2, width=16).scene
    rays = camera.compute_rays().numpy() if rays is None else np.ascontiguousarray(rays, np.float32)
    hits = [raycast.cast_rays(scene, pose, rays) for pose in poses]
    return [
        Frame(index, float(index), np.uint8(255 * hit.colour), camera, hit.distance, pose)
        for index, (hit, pose) in enumerate(zip(hits, poses, strict=True))
    ]


def renumber_frames(frames):
    return [replace(frame, index=index, time=float(index)) for index, frame in enumerate(frames)]


def map_poses(frames, function):
    return [replace(frame, world_from_camera=function(frame.world_from_camera)) for frame in frames]


def make_recording(frames, units_per_metre=1000):
    """Return an unchecked recording in memory, whose layout implies millimetres whatever `units_per_metre` is."""
    records = [
        FrameRecord(
            source=f"frame {index}",
            name=str(index),
            time=float(index),
            read_colour=frame.image.copy,
            read_depth=None if frame.depth is None else np.rint(frame.depth * units_per_metre).astype(np.uint16).copy,
            world_from_camera=frame.world_from_camera,
        )
        for index, frame in enumerate(frames)
    ]
    calibration = Calibration(tuple(frames[0].camera.intrinsics.tolist()))
    return Recording(Path("memory"), Manifest("test", records, calibration), 1280)


def write_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix.lower(), image)[1].tobytes())


def write_sequence_directory(directory, frames, units_per_metre=1000, first_depth_number=0):
    """Write ScanNet's export layout."""
    for name in ("pose", "intrinsic"):
        (directory / name).mkdir(parents=True)
    for index, frame in enumerate(frames):
        write_image(directory / f"color/{index}.jpg", frame.image[..., ::-1])
        stored_depth = np.rint(frame.depth * units_per_metre).astype(np.uint16)
        write_image(directory / f"depth/{index + first_depth_number}.png", stored_depth)
        if frame.world_from_camera is not None:
            np.savetxt(directory / f"pose/{index}.txt", frame.world_from_camera)
    np.savetxt(directory / "intrinsic/intrinsic_color.txt", frames[0].camera.compute_matrix().numpy())
    return directory


def write_tum_directory(directory, frames, times, units_per_metre=5000, quaternion_order="xyzw"):
    """Write the TUM layout, with a camera matrix."""
    rows = []
    for index, (time, frame) in enumerate(zip(times, frames, strict=True)):
        write_image(directory / f"rgb/{index}.jpg", frame.image[..., ::-1])
        write_image(directory / f"depth/{index}.png", np.rint(frame.depth * units_per_metre).astype(np.uint16))
        quaternion = dict(zip("xyzw", Rotation.from_matrix(frame.world_from_camera[:3, :3]).as_quat(), strict=True))
        rows.append([time, *frame.world_from_camera[:3, 3], *(quaternion[axis] for axis in quaternion_order)])
    for name, suffix in (("rgb", "jpg"), ("depth", "png")):
        lines = [f"{time:.6f} {name}/{index}.{suffix}\n" for index, time in enumerate(times)]
        (directory / f"{name}.txt").write_text("".join(lines))
    np.savetxt(directory / "groundtruth.txt", rows, fmt="%.6f")
    np.savetxt(directory / "intrinsic_color.txt", frames[0].camera.compute_matrix().numpy())
    return directory


class BagBuilder:
    """Collects messages, and writes them in that order as a bag of `kind`: "ros1", "ros2" or "mcap"."""

    def __init__(self, kind="ros1"):
        self.kind = kind
        self.messages = []
        self.store = get_typestore(Stores.ROS1_NOETIC if kind == "ros1" else Stores.ROS2_HUMBLE)
        if "tf2_msgs/msg/TFMessage" not in self.store.types:
            definition = "geometry_msgs/TransformStamped[] transforms"
            self.store.register(get_types_from_msg(definition, "tf2_msgs/msg/TFMessage"))

    def add_transform(self, topic, parent, child, parent_from_child, seconds=0):
        quaternion = Rotation.from_matrix(parent_from_child[:3, :3]).as_quat()
        translation = self._make("geometry_msgs/Vector3", *parent_from_child[:3, 3])
        transform = self._make(
            "geometry_msgs/Transform", translation, self._make("geometry_msgs/Quaternion", *quaternion)
        )
        stamped = self._make("geometry_msgs/TransformStamped", self._make_header(parent, seconds), child, transform)
        self.messages.append((topic, self._make("tf2_msgs/TFMessage", [stamped])))

    def add_camera_info(self, topic, frame_id, camera, model="plumb_bob", distortion=(0.0,) * 5, baseline=None):
        region = self._make("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
        matrix = camera.compute_matrix().double().numpy()
        projection = np.zeros((3, 4)) if baseline is None else matrix @ np.c_[np.eye(3), [-baseline, 0, 0]]
        lens = (model, np.array(distortion), matrix.ravel(), np.zeros(9), projection.ravel())
        fields = (self._make_header(frame_id, 0), camera.height, camera.width, *lens, 0, 0, region)
        self.messages.append((topic, self._make("sensor_msgs/CameraInfo", *fields)))

    def add_imu(self, topic, frame_id, seconds, acceleration):
        orientation = self._make("geometry_msgs/Quaternion", 0.0, 0.0, 0.0, 1.0)
        vectors = (self._make("geometry_msgs/Vector3", *vector) for vector in ((0.0, 0.0, seconds), acceleration))
        fields = [item for value in (orientation, *vectors) for item in (value, np.zeros(9))]
        self.messages.append((topic, self._make("sensor_msgs/Imu", self._make_header(frame_id, seconds), *fields)))

    def add_image(self, topic, frame_id, seconds, pixels, encoding):
        rows = np.pad(pixels.reshape(len(pixels), -1).view(np.uint8), ((0, 0), (0, 4)))
        fields = (self._make_header(frame_id, seconds), *pixels.shape[:2], encoding, 0, rows.shape[1], rows.ravel())
        self.messages.append((topic, self._make("sensor_msgs/Image", *fields)))

    def add_compressed_image(self, topic, frame_id, seconds, content, image_format):
        fields = (self._make_header(frame_id, seconds), image_format, np.frombuffer(content, np.uint8))
        self.messages.append((topic, self._make("sensor_msgs/CompressedImage", *fields)))

    def write(self, path, arrival_interval_ns=10**8, start_ns=10**11):
        plugin = rosbag2.StoragePlugin.MCAP if self.kind == "mcap" else rosbag2.StoragePlugin.SQLITE3
        is_ros1 = self.kind == "ros1"
        serialise = self.store.serialize_ros1 if is_ros1 else self.store.serialize_cdr
        types = {topic: message.__msgtype__ for topic, message in self.messages}
        with rosbag1.Writer(path) if is_ros1 else rosbag2.Writer(path, version=9, storage_plugin=plugin) as writer:
            connections = {
                topic: writer.add_connection(topic, name, typestore=self.store) for topic, name in types.items()
            }
            for index, (topic, message) in enumerate(self.messages):
                writer.write(
                    connections[topic], start_ns + index * arrival_interval_ns, serialise(message, types[topic])
                )
        return next(path.glob("*.mcap")) if self.kind == "mcap" else path

    def _make(self, name, *fields):
        return self.store.types[name.replace("/", "/msg/")](*fields)

    def _make_header(self, frame_id, seconds):
        sequence_number = [0] if self.kind == "ros1" else []
        return self._make(
            "std_msgs/Header", *sequence_number, self._make("builtin_interfaces/Time", seconds, 0), frame_id
        )
