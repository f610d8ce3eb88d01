"""Another ROS 2 node, on loopback only. Its types, names and CDR come from Cyclone DDS and not from `scene4d.ros`."""

import os
import time

import numpy as np
from cyclonedds.domain import Domain, DomainParticipant
from cyclonedds.idl import make_idl_struct
from cyclonedds.idl.types import array, float32, float64, int8, int32, sequence, uint8, uint32
from cyclonedds.pub import DataWriter
from cyclonedds.qos import Policy, Qos
from cyclonedds.sub import DataReader
from cyclonedds.topic import Topic
from scipy.spatial.transform import Rotation

DOMAIN_ID = 1 + os.getpid() % 100
_TIMEOUT_S = 300  # the first frame may compile the SLAM
_TYPES = {}
# A domain of its own with the node's id on the wire, so that messages go through UDP although both are in one process.
_CONFIG = f"""<CycloneDDS><Domain>
    <General>
        <Interfaces><NetworkInterface address="127.0.0.1"/></Interfaces><AllowMulticast>false</AllowMulticast>
    </General>
    <Discovery>
        <ExternalDomainId>{DOMAIN_ID}</ExternalDomainId><ParticipantIndex>auto</ParticipantIndex>
        <Peers><Peer address="127.0.0.1"/></Peers>
    </Discovery>
    <Internal><SocketReceiveBufferSize max="4MiB"/></Internal>
</Domain></CycloneDDS>"""


def _define_type(package, type_name, /, **fields):
    _TYPES[type_name] = make_idl_struct(type_name, f"{package}::msg::dds_::{type_name}_", fields)
    return _TYPES[type_name]


Time = _define_type("builtin_interfaces", "Time", sec=int32, nanosec=uint32)
Header = _define_type("std_msgs", "Header", stamp=Time, frame_id=str)
String = _define_type("std_msgs", "String", data=str)
Vector3 = _define_type("geometry_msgs", "Vector3", x=float64, y=float64, z=float64)
Point = _define_type("geometry_msgs", "Point", x=float64, y=float64, z=float64)
Quaternion = _define_type("geometry_msgs", "Quaternion", x=float64, y=float64, z=float64, w=float64)
Pose = _define_type("geometry_msgs", "Pose", position=Point, orientation=Quaternion)
PoseStamped = _define_type("geometry_msgs", "PoseStamped", header=Header, pose=Pose)
Transform = _define_type("geometry_msgs", "Transform", translation=Vector3, rotation=Quaternion)
TransformStamped = _define_type(
    "geometry_msgs", "TransformStamped", header=Header, child_frame_id=str, transform=Transform
)
TFMessage = _define_type("tf2_msgs", "TFMessage", transforms=sequence[TransformStamped])
MapMetaData = _define_type(
    "nav_msgs", "MapMetaData", map_load_time=Time, resolution=float32, width=uint32, height=uint32, origin=Pose
)
OccupancyGrid = _define_type("nav_msgs", "OccupancyGrid", header=Header, info=MapMetaData, data=sequence[int8])
_SIZE = {"height": uint32, "width": uint32}
_define_type(
    "sensor_msgs", "Image", header=Header, **_SIZE, encoding=str, is_bigendian=uint8, step=uint32, data=sequence[uint8]
)
_define_type("sensor_msgs", "CompressedImage", header=Header, format=str, data=sequence[uint8])
_REGION = _define_type("sensor_msgs", "RegionOfInterest", x_offset=uint32, y_offset=uint32, **_SIZE, do_rectify=bool)
_LENS = {"d": sequence[float64], "k": array[float64, 9], "r": array[float64, 9], "p": array[float64, 12]}
_define_type(
    "sensor_msgs",
    "CameraInfo",
    header=Header,
    **_SIZE,
    distortion_model=str,
    **_LENS,
    binning_x=uint32,
    binning_y=uint32,
    roi=_REGION,
)


def wait_for(get_value):
    """Return the first true result of `get_value`."""
    deadline = time.monotonic() + _TIMEOUT_S
    while not (value := get_value()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return value


def convert_to_matrix(vector, quaternion):
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_quat([quaternion.x, quaternion.y, quaternion.z, quaternion.w]).as_matrix()
    pose[:3, 3] = vector.x, vector.y, vector.z
    return pose


class RosPeer:
    def __init__(self, best_effort_topics=()):
        self._domain = Domain(200, _CONFIG)
        self.participant = DomainParticipant(200)
        self._best_effort_topics = best_effort_topics
        self._writers = {}

    def close(self):
        self._domain.__del__()

    def subscribe(self, topic, message_type, is_latched=False):
        return DataReader(self.participant, *self._make_endpoint(topic, message_type, is_latched))

    def publish(self, topic, message, waits_for_subscriber=True):
        if topic not in self._writers:
            writer = DataWriter(self.participant, *self._make_endpoint(topic, type(message), topic == "/tf_static"))
            self._writers[topic] = writer
        if waits_for_subscriber:
            wait_for(self._writers[topic].get_matched_subscriptions)
        self._writers[topic].write(message)

    def play_message(self, connection, content, waits_for_subscriber=True):
        """Publish one message of a ROS 2 bag."""
        message = _TYPES[connection.msgtype.rpartition("/")[2]].deserialize(bytes(content))
        self.publish(connection.topic, message, waits_for_subscriber)

    def _make_endpoint(self, topic, message_type, is_latched):
        is_best_effort = topic in self._best_effort_topics
        qos = Qos(
            Policy.Reliability.BestEffort if is_best_effort else Policy.Reliability.Reliable(10**10),
            Policy.Durability.TransientLocal if is_latched else Policy.Durability.Volatile,
            Policy.History.KeepLast(1 if is_latched else 1000),
            Policy.IgnoreLocal.Participant,
            Policy.DataRepresentation(use_cdrv0_representation=True),
        )
        return Topic(self.participant, f"rt{topic}", message_type), qos
