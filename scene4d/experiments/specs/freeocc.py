"""The parts of the config that `map` and indoor `eval` share."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import PositiveInt

from scene4d.experiments.specs.base import Node, UserPath
from scene4d.utils.validation import Schema, validate_data


class FreeOccSettings(Schema):
    """The top-level keys from which a `Mapper` is built."""

    mode: Literal["rgbd", "mono"]
    device: str
    mapper: Node
    slam: Node
    semantics: Node | None = None
    projection: Node

    def get_unused_slam_keys(self) -> dict[str, str]:
        """Return the keys of the built-in back ends that have no effect in this `mode`."""
        if self.mode == "mono":
            return dict.fromkeys(("slam.handover_spacing", "slam.handover_degrees"), "with mode=mono")
        return {}


class IndoorDataSettings(Schema):
    """The keys of an indoor `data` config that are not arguments of its benchmark."""

    domain: Literal["indoor"]
    scored: list[str] | None = None
    top_k: list[PositiveInt] | None = None
    alignment: Literal["poses", "sim3"]
    saved_dir: UserPath | None = None
    cut_at_missing_pose: bool = False

    @classmethod
    def from_node(cls, data: Mapping[str, Any]) -> "IndoorDataSettings":
        return validate_data(cls, {key: data[key] for key in cls.model_fields if key in data}, prefix="data")


def get_unused_indoor_eval_keys(settings: FreeOccSettings, data: Mapping[str, Any]) -> dict[str, str]:
    """Validate the `data` config of an indoor `eval`, and return FreeOcc's keys that have no effect in it."""
    if IndoorDataSettings.from_node(data).saved_dir is not None:
        keys = ("mode", "device", "mapper", "slam", "data.scored", "data.top_k")
        return dict.fromkeys(keys, "with data.saved_dir, which maps nothing")
    without_semantics = (
        {} if settings.semantics else dict.fromkeys(("data.scored", "data.top_k"), "with semantics=none")
    )
    return settings.get_unused_slam_keys() | without_semantics
