"""The readable name, unit and meaning of each key of `metrics.json`, and the choice of a report's headline metrics."""

import re
from collections.abc import Collection
from typing import Literal, NamedTuple

_MAX_HEADLINE_COUNT = 8
_FALLBACK_HEADLINE_COUNT = 4
_BASELINE_PREFIX = "baseline_"


class MetricDescription(NamedTuple):
    """How a metric is shown. The unit "%" means that the stored value is a fraction."""

    name: str
    unit: str = ""
    better: Literal["higher", "lower", ""] = ""
    meaning: str = ""

    def format_value(self, value: float) -> str:
        """Return `value` with its unit."""
        if self.unit == "%":
            return f"{100 * value:.1f}%"
        number = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
        return f"{number} {self.unit}".strip()


_DESCRIPTIONS: dict[str, tuple] = {
    "clips/count": ("Clips",),
    "clips/timestamps": ("Timestamps",),
    "clips/windows": ("Windows",),
    "depth/abs_rel": ("Depth error (AbsRel)", "%", "lower", "mean error relative to the true depth"),
    "depth/delta_1.25": ("Depth accuracy (δ < 1.25)", "%", "higher", "pixels within a factor of 1.25"),
    "detection/mAP": ("Detection mAP", "%", "higher", "average precision; an absent class counts as 0"),
    "detection/NDS": ("nuScenes detection score (NDS)", "%", "higher", "mAP combined with the box errors"),
    "detection/AP": ("Average precision", "%", "higher"),
    "detection/mATE": ("Box position error (mATE)", "m", "lower"),
    "detection/mASE": ("Box size error (mASE)", "%", "lower", "1 - IoU of the aligned boxes"),
    "detection/mAOE": ("Box heading error (mAOE)", "rad", "lower"),
    "detection/mAVE": ("Box velocity error (mAVE)", "m/s", "lower"),
    "detection/mAAE": ("Box attribute error (mAAE)", "%", "lower"),
    "detection/LET_AP": ("Waymo LET-3D-AP", "%", "higher", "average precision that tolerates 10% of range error"),
    "detection/LET_APL": ("Waymo LET-3D-APL", "%", "higher", "LET-3D-AP, reduced by the range error"),
    "detection/LET_APH": ("Waymo LET-3D-APH", "%", "higher", "LET-3D-AP, reduced by the heading error"),
    "eigen/abs_rel": ("KITTI depth error (AbsRel)", "%", "lower", "Eigen protocol: cropped, up to 80 m"),
    "eigen/sq_rel": ("KITTI squared relative error", "m", "lower"),
    "eigen/rmse": ("KITTI depth RMSE", "m", "lower"),
    "eigen/rmse_log": ("KITTI RMSE of log depth", "", "lower"),
    "eigen/delta_1.25": ("KITTI depth accuracy (δ < 1.25)", "%", "higher"),
    "eigen/delta_1.25_2": ("KITTI depth accuracy (δ < 1.25²)", "%", "higher"),
    "eigen/delta_1.25_3": ("KITTI depth accuracy (δ < 1.25³)", "%", "higher"),
    "esdf/known_m3": ("Volume with a known distance", "m³"),
    "esdf/max_distance_m": ("Largest clearance", "m"),
    "labels/density": ("Label density", "times one scan", "higher"),
    "labels/frames": ("Frames labelled",),
    "labels/pixels_with_depth": ("Pixels with depth", "%", "higher"),
    "labels/voxels_free": ("Free voxels", "%"),
    "labels/voxels_occupied": ("Occupied voxels", "%"),
    "left_out/covered": ("Coverage of a held-out scan", "%", "higher"),
    "left_out/mean_error": ("Mean depth error on a held-out scan", "%", "lower"),
    "left_out/median_error": ("Median depth error on a held-out scan", "%", "lower"),
    "map/free_voxels": ("Free voxels",),
    "map/gaussians": ("Gaussians",),
    "map/keyframes": ("Keyframes",),
    "map/occupied_voxels": ("Occupied voxels",),
    "mesh/area_m2": ("Mesh area", "m²"),
    "mesh/faces": ("Mesh triangles",),
    "mesh/vertices": ("Mesh vertices",),
    "nav2/camera_height_m": ("Camera height above the floor", "m"),
    "nav2/free_m2": ("Free floor", "m²"),
    "nav2/frontiers": ("Frontiers", "", "", "borders between free and unexplored floor"),
    "nav2/occupied_m2": ("Occupied floor", "m²"),
    "nav2/poses_on_free_cells": ("Camera poses on free cells", "%", "higher"),
    "objects/count": ("Objects",),
    "occupancy/iou": ("Occupancy IoU", "%", "higher", "overlap of the predicted and true occupied voxels"),
    "occupancy/miou": ("Semantic occupancy mIoU", "%", "higher", "the overlap per class, averaged"),
    "occupancy/precision": ("Occupancy precision", "%", "higher", "predicted voxels that are truly occupied"),
    "occupancy/recall": ("Occupancy recall", "%", "higher", "truly occupied voxels that are predicted"),
    "occupancy/ray_iou": ("RayIoU", "%", "higher", "class and range of the first voxel along LiDAR-like rays"),
    "query/instances": ("Matches",),
    "query/path_length_m": ("Path to the first match", "m"),
    "query/score_1": ("Score of the first match", "", "higher", "from 0 to 1"),
    "render/lpips": ("Perceptual render error (LPIPS)", "", "lower"),
    "render/psnr": ("Render quality (PSNR)", "dB", "higher"),
    "render/ssim": ("Render similarity (SSIM)", "", "higher"),
    "rig/mAA@15": ("Camera pair accuracy (mAA@15°)", "%", "higher"),
    "rig/rotation_deg": ("Camera rotation error", "degrees", "lower"),
    "rig/translation_cm": ("Camera position error", "cm", "lower"),
    "ros/dropped_frames": ("Frames dropped",),
    "ros/mapped_frames": ("Frames mapped",),
    "ros/queries": ("Queries answered",),
    "ros/received_frames": ("Frames received",),
    "scenes/failed": ("Scenes failed", "", "lower"),
    "scenes/iou": ("Occupancy IoU", "%", "higher"),
    "scenes/mapped": ("Scenes mapped",),
    "semantics/miou": ("Image segmentation mIoU", "%", "higher"),
    "speed/frames_per_s": ("Speed", "frames/s", "higher"),
    "tracking/AMOTA": ("Tracking accuracy (AMOTA)", "%", "higher", "nuScenes' score, averaged over recall"),
    "tracking/AMOTP": ("Tracking position error (AMOTP)", "m", "lower", "2 m at each recall that is not reached"),
    "tracking/MOTA": ("MOTA", "%", "higher", "at the best score threshold"),
    "tracking/IDS": ("Identity switches", "", "lower", "at the best score threshold"),
    "tracking/HOTA": ("Tracking accuracy (HOTA)", "%", "higher", "detection and association combined"),
    "tracking/DetA": ("Detection accuracy (DetA)", "%", "higher"),
    "tracking/AssA": ("Association accuracy (AssA)", "%", "higher"),
    "tracking/LocA": ("Localisation accuracy (LocA)", "%", "higher"),
    "tracking/tracks": ("Tracks",),
    "trajectory/ate_cm": ("Position error at the best scale", "cm", "lower", "RMS, after fitting pose and scale"),
    "trajectory/ate_rigid_cm": ("Position error (ATE)", "cm", "lower", "RMS, after a rigid fit"),
    "trajectory/ate_unaligned_cm": ("Position error from the first pose", "cm", "lower", "RMS, with no fit"),
    "trajectory/scale": ("Scale of the reference over the estimate", "", "", "1 is exact"),
    "trajectory/stretches": ("Separately aligned segments per clip",),
    "trajectory/tracked": ("Frames tracked", "%", "higher"),
    "trajectory/window_ate_cm": ("Position error within a window", "cm", "lower"),
}
# A key with one of these endings is a variant of the key without it.
_VARIANT_NAMES = {
    "_aligned": ", median-scaled",
    "_present": ", present classes",
    "_static": ", static pixels",
    "_dynamic": ", moving objects",
    "_with_failed": ", with failed scenes",
    r"_top(\d+)_by_(score|frequency)": r", top \1 classes by \2",
    r"@(\d+)": r" within \1 m",
}
# In order of priority. Of each group, the first key that a run has is shown.
_HEADLINE_GROUPS = (
    ("trajectory/tracked",),
    ("eigen/abs_rel", "depth/abs_rel"),
    ("trajectory/ate_rigid_cm", "trajectory/ate_cm"),
    ("detection/LET_APL", "detection/NDS"),
    ("detection/LET_AP", "detection/mAP"),
    ("tracking/AMOTA",),
    ("occupancy/miou",),
    ("render/psnr",),
    ("occupancy/ray_iou", "occupancy/iou"),
    ("tracking/HOTA",),
    ("scenes/mapped",),
    ("objects/count",),
    ("nav2/free_m2",),
    ("nav2/poses_on_free_cells",),
    ("nav2/frontiers",),
    ("mesh/area_m2",),
    ("esdf/known_m3",),
    ("ros/mapped_frames",),
    ("ros/dropped_frames",),
    ("map/keyframes",),
    ("speed/frames_per_s",),
    ("tracking/tracks",),
    ("labels/frames",),
    ("labels/density",),
    ("left_out/median_error",),
    ("query/instances",),
    ("query/score_1",),
    ("query/path_length_m",),
)


def describe_metric(key: str) -> MetricDescription:
    """Describe `task/metric` or `task/metric/part`. An unknown key, such as a user's own, is named by its words."""
    if key.startswith(_BASELINE_PREFIX):
        description = describe_metric(key.removeprefix(_BASELINE_PREFIX))
        return description._replace(name=f"Baseline: {description.name}")
    if key in _DESCRIPTIONS:
        return MetricDescription(*_DESCRIPTIONS[key])
    if key.count("/") > 1:
        parent_key, _, part = key.rpartition("/")
        description = describe_metric(parent_key)
        return description._replace(name=f"{description.name}: {part.replace('_', ' ')}", meaning="")
    for pattern, template in _VARIANT_NAMES.items():
        if (match := re.search(f"{pattern}$", key)) and key[: match.start()] in _DESCRIPTIONS:
            description = describe_metric(key[: match.start()])
            return description._replace(name=description.name + match.expand(template), meaning="")
    words = key.replace("/", ": ").replace("_", " ")
    return MetricDescription(words[:1].upper() + words[1:])


def select_headline_keys(keys: Collection[str], is_metric: bool = True) -> list[str]:
    """Return the few of `keys` that summarise a run, the most important first.

    A fitted scale can hide drift, so the ATE with one leads only if the trajectory has no scale of its own.
    """
    keys = [key for key in keys if is_metric or key != "trajectory/ate_rigid_cm"]
    present_groups = ([key for key in group if key in keys] for group in _HEADLINE_GROUPS)
    headline_keys = [group[0] for group in present_groups if group][:_MAX_HEADLINE_COUNT]
    return headline_keys or [key for key in keys if key.count("/") <= 1][:_FALLBACK_HEADLINE_COUNT]
