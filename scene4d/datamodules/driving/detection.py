"""Recognition of a driving dataset by the files under its root."""

from pathlib import Path

_PATTERNS = {
    "lyft": ("train_data/scene.json", "test_data/scene.json", "v1.0[0-9]-*/scene.json", "v1.0[0-9]-*/*/scene.json"),
    "nuscenes": ("v1.0-*/scene.json",),
    "kitti": ("*/*_drive_*_sync",),
    "waymo": ("*.tfrecord", "*/*.tfrecord", "*/camera_image/*.parquet"),
    "argoverse2": ("*/*/city_SE3_egovehicle.feather", "sensor/*/*/city_SE3_egovehicle.feather"),
    "ddad": ("ddad.json", "ddad_train_val/ddad.json", "scene_dataset*.json"),
    "supervisely": ("*/frame_pointcloud_map.json",),
    "pai": ("clip_index.parquet",),
    "folder": ("rig.yaml", "*/*/rig.yaml"),
}


def detect_dataset(root: Path) -> str | None:
    """Return the option of `data=` that reads `root`, as `data.root` or as one split of Waymo v1, or None."""
    if not root.is_dir():
        return None
    return next((name for name, patterns in _PATTERNS.items() if any(any(root.glob(item)) for item in patterns)), None)
