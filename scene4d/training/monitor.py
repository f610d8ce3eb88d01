"""What the name of a validation metric implies: its task, and whether lower is better. Does not import torch."""

import re
from typing import Literal

from scene4d.utils.errors import UserError

MonitorMode = Literal["min", "max"]

TASK_BY_METRIC_PREFIX = {
    **dict.fromkeys(("depth", "trajectory", "rig", "semantics"), "geo"),
    "detection": "det",
    "occupancy": "occ",
    "render": "gs",
}
_RANGE_OR_CLASS = r"(/.+)?"
_METRICS_BY_MODE: dict[MonitorMode, str] = {
    "min": r"depth/abs_rel(_aligned)?|trajectory/(window_)?ate_(rigid_|unaligned_)?cm|rig/(translation_cm|rotation_deg)"
    r"|detection/m?A[TSOVA]E|render/lpips(_static|_dynamic)?|train/loss|loss/.+",
    "max": r"depth/delta_1\.25(_aligned)?|rig/mAA@15|semantics/miou|detection/(m?AP|NDS)(_present)?"
    r"|tracking/(HOTA|DetA|AssA|LocA)|occupancy/(m?iou(_present)?|precision|recall)"
    r"|render/(psnr|ssim)(_static|_dynamic)?",
}


def infer_monitor_mode(metric: str) -> MonitorMode | None:
    """Return `min` for a built-in error or loss, `max` for a built-in accuracy, and None for any other name."""
    for mode, pattern in _METRICS_BY_MODE.items():
        if re.fullmatch(f"({pattern}){_RANGE_OR_CLASS}", metric):
            return mode
    return None


def resolve_monitor_mode(metric: str, mode: Literal["auto", "min", "max"], mode_key: str) -> MonitorMode:
    """Return `mode`, or the metric's own if it is `auto`. `mode_key` is the config key, for the error message."""
    if mode != "auto":
        return mode
    if inferred_mode := infer_monitor_mode(metric):
        return inferred_mode
    raise UserError(
        f"The monitored metric {metric!r} is not a built-in one, such as depth/abs_rel or detection/mAP. "
        f"For a metric of your own head, also set {mode_key}=min or {mode_key}=max."
    )
