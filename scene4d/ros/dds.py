"""A ROS 2 node's publishers and subscriptions on Cyclone DDS, with the names and QoS of ROS 2's DDS mapping.

rosbags defines the message types and serialises them, since it reads an image without a Python loop over its bytes.
"""

import logging
import os
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, Self

import numpy as np
from cyclonedds.builtin import BuiltinDataReader, BuiltinTopicDcpsPublication
from cyclonedds.core import DDSException
from cyclonedds.domain import Domain, DomainParticipant
from cyclonedds.idl import IdlStruct, make_idl_struct, types
from cyclonedds.pub import DataWriter
from cyclonedds.qos import Policy, Qos
from cyclonedds.sub import DataReader
from cyclonedds.topic import Topic
from rosbags.interfaces import Nodetype
from rosbags.serde import SerdeError
from rosbags.typesys import Stores, get_typestore
from rosbags.typesys.store import Typestore

from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)

Discovery = Literal["localhost", "subnet"]

_TOPIC_PREFIX = "rt"
_MAX_BLOCKING_TIME_NS = 100_000_000  # that a write waits for a slow subscriber
_MAX_DISCOVERED_ENDPOINTS = 4096
_PRIMITIVE_TYPES = {"bool": bool, "char": types.uint8, "string": str}
# As in rmw_cyclonedds, each process takes one of the well-known unicast ports, at which the others probe for it.
_COMMON_CONFIG = """<CycloneDDS><Domain>
    <Discovery><ParticipantIndex>auto</ParticipantIndex><MaxAutoParticipantIndex>64</MaxAutoParticipantIndex></Discovery>
    <Internal><SocketReceiveBufferSize max="16MiB"/></Internal>
</Domain></CycloneDDS>"""
# A node that starts later and announces itself by multicast is found only by these probes, so they must never stop.
_LOCALHOST_CONFIG = """<CycloneDDS><Domain>
    <General>
        <Interfaces><NetworkInterface address="127.0.0.1"/></Interfaces>
        <AllowMulticast>false</AllowMulticast>
    </General>
    <Discovery><SPDPInterval>2s</SPDPInterval><Peers><Peer address="127.0.0.1" PruneDelay="inf"/></Peers></Discovery>
</Domain></CycloneDDS>"""


@dataclass(frozen=True)
class QosProfile:
    """The history keeps the last `depth` messages. With `is_latched` (transient local), late subscribers get them."""

    depth: int = 10
    is_reliable: bool = True
    is_latched: bool = False


LATCHED = QosProfile(depth=1, is_latched=True)


class Participant:
    """One ROS 2 node in the graph. A process can hold one per `domain_id`; `close`, or a `with` block, removes it.

    Args:
        name: The node's name.
        namespace: Such as "/robot1", or "/". It is prepended to the topics that do not start with "/".
        domain_id: ROS_DOMAIN_ID.
        discovery: "localhost" sends on the loopback interface only. "subnet" is ROS 2's default, multicast
            on the network, and also applies `CYCLONEDDS_URI`.
        distribution: Of the other nodes, such as "humble". It determines the layout of `ros_discovery_info`.
    """

    def __init__(
        self,
        name: str,
        namespace: str = "/",
        domain_id: int = 0,
        discovery: Discovery = "localhost",
        distribution: str = "jazzy",
    ) -> None:
        self.name = name
        self.namespace = "/" + namespace.strip("/")
        self.typestore = _load_typestore(distribution)
        network_config = os.environ.get("CYCLONEDDS_URI", "") if discovery == "subnet" else _LOCALHOST_CONFIG
        try:
            self._domain = Domain(domain_id, f"{_COMMON_CONFIG},{network_config}")
            self._participant = DomainParticipant(domain_id, Qos(Policy.Userdata(b"enclave=/;")))
        except DDSException as error:
            raise UserError(f"Cannot join domain_id={domain_id} with discovery={discovery}: {error}") from error
        self._publications = BuiltinDataReader(self._participant, BuiltinTopicDcpsPublication)
        self._readers: list[DataReader] = []
        self._writers: list[DataWriter] = []
        graph_type = "rmw_dds_common/msg/ParticipantEntitiesInfo"
        graph_topic = self._create_topic("ros_discovery_info", graph_type)
        self._graph_publisher = Publisher(
            DataWriter(self._participant, graph_topic, self._make_qos(graph_type, LATCHED)), self.typestore
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Delete the DDS entities. cyclonedds exposes that only as their finaliser."""
        self._domain.__del__()

    def resolve_topic(self, topic: str) -> str:
        """Return the absolute name of `topic`. "~/name" lies below the node's own name."""
        if topic.startswith("/"):
            return topic
        relative_name = self.name + topic[1:] if topic.startswith("~/") else topic
        return f"{self.namespace.rstrip('/')}/{relative_name}"

    def make_message(self, type_name: str, **fields: Any) -> Any:
        """Return a message of a type such as "std_msgs/msg/String". A field that is not given is zero or empty."""
        defaults = {
            name: self._make_default(*field)
            for name, field in self.typestore.fielddefs[type_name][1]
            if name not in fields
        }
        return self.typestore.types[type_name](**defaults, **fields)

    def create_publisher(self, topic: str, type_name: str, profile: QosProfile) -> "Publisher":
        dds_topic = self._create_topic(_TOPIC_PREFIX + self.resolve_topic(topic), type_name)
        self._writers.append(DataWriter(self._participant, dds_topic, self._make_qos(type_name, profile)))
        self._announce_node()
        return Publisher(self._writers[-1], self.typestore)

    def create_subscription(self, topic: str, type_name: str, profile: QosProfile) -> "Subscription":
        return Subscription(self, self.resolve_topic(topic), type_name, profile)

    def create_reader(
        self, topic: str, type_name: str, profile: QosProfile, replaced: DataReader | None = None
    ) -> DataReader:
        """Return the DDS reader of a subscription to the absolute `topic`, and forget the reader `replaced`."""
        dds_topic = self._create_topic(_TOPIC_PREFIX + topic, type_name)
        qos = self._make_qos(type_name, profile)
        self._readers = [reader for reader in self._readers if reader is not replaced]
        self._readers.append(DataReader(self._participant, dds_topic, qos))
        self._announce_node()
        return self._readers[-1]

    def list_published_topics(self, type_names: tuple[str, ...]) -> list[str]:
        """Return the topics that any node publishes with one of `type_names`."""
        dds_type_names = {_mangle_type_name(name) for name in type_names}
        endpoints = self._publications.read(_MAX_DISCOVERED_ENDPOINTS)
        names = {each.topic_name for each in endpoints if each.type_name in dds_type_names}
        return sorted(name.removeprefix(_TOPIC_PREFIX) for name in names)

    def _create_topic(self, dds_name: str, type_name: str) -> Topic:
        return Topic(self._participant, dds_name, _make_topic_type(self.typestore, type_name))

    def _make_qos(self, type_name: str, profile: QosProfile) -> Qos:
        history = Policy.History.KeepLast(profile.depth)
        policies = [
            history,
            Policy.Reliability.Reliable(_MAX_BLOCKING_TIME_NS)
            if profile.is_reliable
            else Policy.Reliability.BestEffort,
            Policy.DataRepresentation(use_cdrv0_representation=True),  # ROS 2 uses XCDR 1
            Policy.Userdata(f"typehash={self.typestore.hash_rihs01(type_name)};".encode()),  # REP 2011
        ]
        if profile.is_latched:
            policies.append(Policy.Durability.TransientLocal)
        return Qos(*policies)

    def _announce_node(self) -> None:
        """Publish which endpoints belong to this node, as `ros2 node list` and `ros2 node info` need."""

        def make_gid(entity: Any) -> Any:
            gid = self.make_message("rmw_dds_common/msg/Gid")
            gid.data[:16] = list(entity.guid.bytes)
            return gid

        node = self.make_message(
            "rmw_dds_common/msg/NodeEntitiesInfo",
            node_namespace=self.namespace,
            node_name=self.name,
            reader_gid_seq=[make_gid(reader) for reader in self._readers],
            writer_gid_seq=[make_gid(writer) for writer in self._writers],
        )
        self._graph_publisher.publish(
            self.make_message(
                "rmw_dds_common/msg/ParticipantEntitiesInfo",
                gid=make_gid(self._participant),
                node_entities_info_seq=[node],
            )
        )

    def _make_default(self, kind: Nodetype, detail: Any) -> Any:
        if kind == Nodetype.NAME:
            return self.make_message(detail)
        if kind == Nodetype.BASE:
            return "" if detail[0] == "string" else 0
        (element_kind, element), length = detail
        length *= kind == Nodetype.ARRAY  # that of a sequence is its bound
        if element_kind == Nodetype.BASE and element[0] != "string":
            return np.zeros(length, "uint8" if element[0] == "char" else element[0])
        return [self._make_default(element_kind, element) for _ in range(length)]


class Publisher:
    """Writes messages to one topic, from any thread."""

    def __init__(self, writer: DataWriter, typestore: Typestore) -> None:
        self._writer = writer
        self._typestore = typestore

    @property
    def subscription_count(self) -> int:
        return self._writer.get_publication_matched_status().current_count

    def publish(self, message: Any) -> None:
        self.publish_serialised(self._typestore.serialize_cdr(message, message.__msgtype__))

    def publish_serialised(self, content: bytes | memoryview) -> None:
        """Publish CDR with its encapsulation header, as a ROS 2 bag stores it."""
        try:
            self._writer.write(self._writer.data_type(bytes(content)))
        except DDSException as error:  # a stalled subscriber loses this message, and must not stop the node
            if error.code != DDSException.DDS_RETCODE_TIMEOUT:
                raise


class Subscription:
    """Queues the messages of one topic. It turns best effort if a publisher is, as ROS 2's "best available" does.

    Attributes:
        topic: The absolute name.
    """

    def __init__(self, participant: Participant, topic: str, type_name: str, profile: QosProfile) -> None:
        self.topic = topic
        self._participant = participant
        self._type_name = type_name
        self._profile = profile
        self._reader = participant.create_reader(topic, type_name, profile)

    def take_messages(self, max_count: int | None = None) -> list[Any]:
        """Remove and return the queued messages, the oldest first, without waiting."""
        messages = []
        for sample in self._reader.take(max_count or self._profile.depth):
            if sample.sample_info.valid_data:
                try:
                    messages.append(self._participant.typestore.deserialize_cdr(sample.content, self._type_name))
                except (SerdeError, ValueError) as error:
                    logger.warning("A message of %s is invalid and was dropped: %s", self.topic, error)
        if (
            self._profile.is_reliable
            and not self._profile.is_latched
            and self._reader.get_requested_incompatible_qos_status().total_count
        ):
            self._profile = QosProfile(self._profile.depth, is_reliable=False)
            self._reader = self._participant.create_reader(self.topic, self._type_name, self._profile, self._reader)
        return messages


@cache
def _load_typestore(distribution: str) -> Typestore:
    return get_typestore(Stores.LATEST if distribution == "rolling" else Stores[f"ROS2_{distribution.upper()}"])


def _mangle_type_name(type_name: str) -> str:
    package, kind, name = type_name.split("/")
    return f"{package}::{kind}::dds_::{name}_"


@cache
def _make_topic_type(typestore: Typestore, type_name: str) -> Any:
    """Return a class that describes `type_name` to DDS, and whose instances hold a serialised message."""

    class SerialisedMessage:
        __idl__ = _make_idl_struct(typestore, type_name).__idl__

        def __init__(self, content: bytes) -> None:
            self.content = content

        def serialize(self, **_: Any) -> bytes:
            return self.content

        @classmethod
        def deserialize(cls, content: bytes) -> Self:
            return cls(content)

        deserialize_key = deserialize

    return SerialisedMessage


@cache
def _make_idl_struct(typestore: Typestore, type_name: str) -> type[IdlStruct]:
    idl: Any = types  # its generics are built at run time

    def convert_field(kind: Nodetype, detail: Any) -> Any:
        if kind == Nodetype.NAME:
            return _make_idl_struct(typestore, detail)
        if kind == Nodetype.BASE:
            name, max_length = detail
            return idl.bounded_str[max_length] if max_length else _PRIMITIVE_TYPES.get(name) or getattr(types, name)
        element, length = detail
        if kind == Nodetype.ARRAY:
            return idl.array[convert_field(*element), length]
        return idl.sequence[convert_field(*element), length] if length else idl.sequence[convert_field(*element)]

    fields = {name: convert_field(*field) for name, field in typestore.fielddefs[type_name][1]}
    return make_idl_struct(type_name.rpartition("/")[2], _mangle_type_name(type_name), fields)
