"""Builds FreeOcc's parts from the config that `map` and `eval` share."""

import inspect
from pathlib import Path
from typing import Any

from scene4d.datamodules.generated.room import CLASSES
from scene4d.experiments.config.instantiate import instantiate_target
from scene4d.experiments.specs.base import Node
from scene4d.experiments.specs.freeocc import FreeOccSettings
from scene4d.freeocc.mapper import Mapper
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.semantics.interface import Semantics
from scene4d.freeocc.slam.interface import Slam
from scene4d.freeocc.storage import load_map
from scene4d.utils.devices import Device
from scene4d.utils.errors import UserError

_GROUND_TRUTH_LABELS = {"_target_": "scene4d.freeocc.semantics.saved.LabelImages", "labels_dir": None, "names": None}


def substitute_scene(node: Node, scene: str) -> Node:
    """Return `node` with `scene` in place of `{scene}` in each path."""
    return {
        key: value.replace("{scene}", scene)
        if key.endswith(("_dir", "_file", "_path")) and isinstance(value, str)
        else value
        for key, value in node.items()
    }


def build_semantics(node: Node | None, device: Device, generated: bool) -> Semantics | None:
    """Build the `semantics` config. The frames of a `generated` room carry their own label images."""
    node = dict(node or {})
    if node.pop("true_labels_if_generated", False) and generated:
        node = _GROUND_TRUTH_LABELS
    if generated and node.items() >= _GROUND_TRUTH_LABELS.items():
        node = node | {"names": list(CLASSES)}
    return instantiate_target(node, device=device) if node else None


def build_slam(node: Node, mode: str, device: Device) -> Slam:
    """Build the `slam` config. Only a back end that runs a network takes a device."""
    slam = instantiate_target(node, mode=mode)
    if hasattr(slam, "set_device"):
        slam.set_device(device)
    return slam


def build_mapper(
    settings: FreeOccSettings, semantics: Semantics | None, device: Device, slam: Slam | None = None, **options: Any
) -> Mapper:
    """Build a mapper, around `slam` if given. `options` are further arguments of `Mapper`."""
    slam = slam or build_slam(settings.slam, settings.mode, device)
    rule = instantiate_target(settings.projection)
    return instantiate_target(
        {"_target_": "scene4d.freeocc.mapper.Mapper", **settings.mapper},
        slam=slam,
        semantics=semantics,
        projection=rule,
        device=device,
        **options,
    )


def load_continued_map(path: Path | None, mapper_node: Node, device: Device) -> SceneMap | None:
    """Load a saved map. It keeps its own Gaussian spacing and shape, so other values of those keys are refused."""
    if path is None:
        return None
    scene_map = load_map(path, device)
    for key, saved_value in (("spacing", scene_map.spacing), ("elongation", scene_map.elongation)):
        default = inspect.signature(Mapper).parameters[key].default
        if (value := mapper_node.get(key, default)) not in (default, saved_value):
            raise UserError(f"mapper.{key}={value} has no effect with map={path}, which has {saved_value:g}.")
    return scene_map


def describe_projection(node: Node) -> dict[str, Any]:
    """Return the protocol's entries for the `projection` config. A user's own rule is named by its `_target_`."""
    arguments = {key: value for key, value in node.items() if key != "_target_"}
    return {"projection": getattr(instantiate_target(node), "name", node["_target_"]), "projection settings": arguments}
