"""The classes and splits of the nuScenes benchmarks."""

from pathlib import Path

from scene4d.datamodules.driving.nuscenes.tables import TableSchema
from scene4d.io.files import read_json
from scene4d.utils.errors import make_unknown_choice_error

CAMERAS = ("CAM_FRONT", "CAM_FRONT_RIGHT", "CAM_BACK_RIGHT", "CAM_BACK", "CAM_BACK_LEFT", "CAM_FRONT_LEFT")

BOX_CLASSES = (
    *("car", "truck", "bus", "trailer", "construction_vehicle"),
    *("pedestrian", "motorcycle", "bicycle", "traffic_cone", "barrier"),
)
ATTRIBUTES = (
    *("vehicle.moving", "vehicle.parked", "vehicle.stopped", "cycle.with_rider", "cycle.without_rider"),
    *("pedestrian.moving", "pedestrian.standing", "pedestrian.sitting_lying_down"),
)
CLASS_ATTRIBUTES = ((0, 1, 2),) * 5 + ((5, 6, 7), (3, 4), (3, 4), (), ())
POINT_CLASSES = (
    *("barrier", "bicycle", "bus", "car", "construction_vehicle", "motorcycle", "pedestrian", "traffic_cone"),
    *("trailer", "truck", "driveable_surface", "other_flat", "sidewalk", "terrain", "manmade", "vegetation"),
)
BICYCLE_RACK_LABEL = len(BOX_CLASSES) + 1

# Detection and lidarseg merge the raw categories alike, and ignore those that are not listed.
MERGED_CLASS_BY_CATEGORY = {
    **{f"vehicle.{name}": name for name in ("car", "truck", "trailer", "motorcycle", "bicycle")},
    **{f"vehicle.bus.{kind}": "bus" for kind in ("bendy", "rigid")},
    **{
        f"human.pedestrian.{kind}": "pedestrian" for kind in ("adult", "child", "construction_worker", "police_officer")
    },
    **{f"flat.{name}": name for name in ("driveable_surface", "sidewalk", "terrain")},
    **{f"static.{name}": name for name in ("manmade", "vegetation")},
    "vehicle.construction": "construction_vehicle",
    "movable_object.trafficcone": "traffic_cone",
    "movable_object.barrier": "barrier",
    "flat.other": "other_flat",
}
VERSIONS = ("v1.0-trainval", "v1.0-mini", "v1.0-test")


def _index_categories(class_names: tuple[str, ...]) -> dict[str, int]:
    return {
        category: class_names.index(name) for category, name in MERGED_CLASS_BY_CATEGORY.items() if name in class_names
    }


SCHEMA = TableSchema(
    name="nuscenes",
    channels=(*CAMERAS, "LIDAR_TOP"),
    box_labels=_index_categories(BOX_CLASSES) | {"static_object.bicycle_rack": BICYCLE_RACK_LABEL},
    other_label=len(BOX_CLASSES),
    attributes=ATTRIBUTES,
    point_labels=_index_categories(POINT_CLASSES),
)


def get_split_scene_names(split: str) -> list[str]:
    """Return the sorted names of a split's scenes."""
    # Each split is stored as space-separated ranges of scene numbers, such as "1-2 4".
    splits = read_json(Path(__file__).with_name("splits.json"))
    splits["trainval"] = f"{splits['train']} {splits['val']}"
    if split not in splits:
        raise make_unknown_choice_error("nuScenes split", split, splits)
    ranges = [[int(bound) for bound in text.split("-")] for text in splits[split].split()]
    return sorted(f"scene-{number:04d}" for bounds in ranges for number in range(bounds[0], bounds[-1] + 1))


def get_split_version(split: str) -> str:
    """Return the name of the directory that holds a split's tables."""
    if split.startswith("mini_"):
        return "v1.0-mini"
    return "v1.0-test" if split == "test" else "v1.0-trainval"
