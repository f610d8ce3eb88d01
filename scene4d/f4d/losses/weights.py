"""The weight of each loss term within its task. The defaults are the paper's, where it gives one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LossWeights:
    metric_scale: bool = True  # False divides each window's ground truth by its mean distance, as VGGT does
    depth: float = 1.0
    log_depth: float = 0.0  # not in the paper
    points: float = 1.0
    semantics: float = 1.0
    rig_rotation: float = 10.0
    rig_translation: float = 10.0
    ego_rotation: float = 10.0
    ego_translation: float = 10.0
    relative: float = 1.0  # times the ego weights
    box_class: float = 2.0
    box_regression: float = 0.25
    box_attribute: float = 0.2
    denoising: float = 1.0
    detection_2d: float = 1.0
    occupied: float = 1.0
    lovasz: float = 0.1
    voxel_class: float = 1.0
    dice: float = 1.0
    bev: float = 0.5
    rgb: float = 1.0
    lpips: float = 0.2
    inverse_distance: float = 0.1
    opacity: float = 2.0
    source_rgb: float = 0.1
    normals: float = 0.05
    sky: float = 0.5
    colour_response: float = 0.1
