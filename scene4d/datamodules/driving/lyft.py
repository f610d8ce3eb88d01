"""The reader of `data=lyft`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Float32

from scene4d.datamodules.driving.nuscenes import classes
from scene4d.datamodules.driving.nuscenes.table_source import (
    SCAN_COLUMN_COUNT,
    TableSource,
    VehicleGeometry,
    read_raw_array,
)
from scene4d.datamodules.driving.nuscenes.tables import TableSchema, open_tables, read_scene_names
from scene4d.datamodules.driving.selection import (
    Split,
    describe_split,
    select_camera_names,
    select_listed_clips,
    validate_box_range,
    validate_clip_names,
)
from scene4d.datamodules.driving.source import LabelKind
from scene4d.io.driving import LabelSpec
from scene4d.utils.errors import UserError, make_unknown_choice_error

BOX_CLASSES = (
    *("car", "truck", "bus", "emergency_vehicle", "other_vehicle"),
    *("motorcycle", "bicycle", "pedestrian", "animal"),
)
_ZOOMED_CAMERA = "CAM_FRONT_ZOOMED"
_SCHEMA = TableSchema(
    name="lyft",
    channels=classes.SCHEMA.channels,
    box_labels={name: label for label, name in enumerate(BOX_CLASSES)},
    other_label=len(BOX_CLASSES),
    may_omit_annotations=True,
)
_SPLITS = ("train", "val", "trainval", "test")
_VALIDATION_STRIDE = 6  # 30 of the 180 annotated scenes
_TRUNCATED_SCAN = "host-a011_lidar1_1233090652702363606.bin"  # as published, it lacks the last point's last two values


class Lyft(TableSource):
    """Lyft Level 5 Perception, in the layout of Kaggle's download or of Lyft's own archives.

    Args:
        root: Holds the tables (`train_data/` or `v1.01-train/`) beside the images and scans.
        split: "train", "val" (every sixth annotated scene), "trainval", "test", or a list of scene names.
        box_range: Minimum xyz and maximum xyz of the detection range, in metres in the vehicle frame.
        skip_missing: Leave out the scenes whose sensor files are absent.
        cameras: The cameras to read, the reference camera first; None reads all but CAM_FRONT_ZOOMED.
    """

    default_cameras = classes.CAMERAS
    # The cameras fire clockwise from the rear one, and the scan is stamped one revolution after that.
    vehicle = VehicleGeometry(rear=-1.3, front=4.0, half_width=1.1, scan_duration_s=0.1, scan_end_direction=(-1, 0))

    def __init__(
        self,
        root: str | Path,
        split: Split,
        box_range: Sequence[float] = (-80.0, -80.0, -5.0, 80.0, 80.0, 3.0),
        skip_missing: bool = False,
        cameras: Sequence[str] | None = None,
    ) -> None:
        self.spec = LabelSpec(BOX_CLASSES, validate_box_range(box_range))
        root = Path(root).expanduser().resolve()
        part = _select_part(root, split)
        self.table_directory = _find_table_directory(root, part)
        # Kaggle's archives unpack to train_images/ and train_lidar/, although the tables name images/ and lidar/.
        renamed_paths = {name: self.table_directory.parent / f"{part}_{name}" for name in ("images", "lidar")}
        self._renamed_directories = {name: path for name, path in renamed_paths.items() if path.is_dir()}
        self._open_index(cameras)
        scene_names = [name.decode() for name in self.index["scenes"]["name"]]
        self.scene_indices = np.flatnonzero(np.isin(scene_names, _select_scenes(scene_names, split, root)))
        split_scene_count = len(self.scene_indices)
        if skip_missing:
            self.remove_incomplete_scenes(cameras)
        self.protocol = {"dataset": "lyft", **describe_split(split), "scenes": len(self.scene_indices)}
        if not len(self.scene_indices):
            raise UserError(
                f"{root} has no complete scene of the split '{self.protocol['split']}', among {len(scene_names)} in "
                f"{self.table_directory.name}/. data.split=trainval uses every annotated scene."
            )
        if len(self.scene_indices) < split_scene_count:
            self.protocol["subset"] = f"{len(self.scene_indices)} of {split_scene_count} scenes"
        self.protocol["depth"] = "one scan of LIDAR_TOP"
        label_kinds: list[LabelKind] = ["depth", "boxes"] if len(self.index["boxes"]) else ["depth"]
        self.offers = label_kinds
        self.open_clips(cameras)

    def open_clips(self, cameras: Sequence[str] | None) -> None:
        self._open_index(cameras)
        super().open_clips(cameras)

    def get_sensor_path(self, record: np.void) -> Path:
        directory_name, _, file_name = record["file"].decode().partition("/")
        return self._renamed_directories.get(directory_name, self.table_directory.parent / directory_name) / file_name

    def read_lidar_points(self, path: Path) -> Float32[np.ndarray, "n 3"]:
        if path.name != _TRUNCATED_SCAN:
            return super().read_lidar_points(path)
        values = read_raw_array(path, np.float32, 1)[:, 0]
        return values[: len(values) - len(values) % SCAN_COLUMN_COUNT].reshape(-1, SCAN_COLUMN_COUNT)[:, :3]

    def _open_index(self, cameras: Sequence[str] | None) -> None:
        """The zoomed camera is indexed only on request, so that no other use depends on its records."""
        camera_names = select_camera_names(cameras or self.default_cameras, (*self.default_cameras, _ZOOMED_CAMERA))
        self.schema = _SCHEMA
        if _ZOOMED_CAMERA in camera_names:
            self.schema = replace(_SCHEMA, channels=(_ZOOMED_CAMERA, *_SCHEMA.channels))
        self.index = open_tables(self.table_directory, self.schema)


def _find_table_directories(root: Path, part: str) -> list[Path]:
    """Return the directories under `root` that hold the tables of `part`, which is "train" or "test"."""
    patterns = (f"{part}_data", f"v1.0[0-9]-{part}", f"v1.0[0-9]-{part}/v1.0[0-9]-{part}", f"*/{part}_data")
    return [path.parent for pattern in patterns for path in sorted(root.glob(f"{pattern}/scene.json"), reverse=True)]


def _find_table_directory(root: Path, part: str) -> Path:
    directories = _find_table_directories(root, part)
    if not directories:
        raise UserError(f"data.root={root} holds neither {part}_data/scene.json nor v1.01-{part}/scene.json.")
    return directories[0]


def _select_part(root: Path, split: Split) -> str:
    """Return the download that holds `split`."""
    if isinstance(split, str):
        if split not in _SPLITS:
            raise make_unknown_choice_error("Lyft split", split, _SPLITS)
        return "test" if split == "test" else "train"
    first_name = validate_clip_names(split)[0]
    is_test = any(first_name in read_scene_names(path) for path in _find_table_directories(root, "test")[:1])
    return "test" if is_test else "train"


def _select_scenes(sorted_names: list[str], split: Split, root: Path) -> list[str]:
    if not isinstance(split, str):
        return select_listed_clips(split, sorted_names, root)
    validation_names = sorted_names[_VALIDATION_STRIDE - 1 :: _VALIDATION_STRIDE]
    if split == "train":
        return sorted(set(sorted_names) - set(validation_names))
    return validation_names if split == "val" else sorted_names
