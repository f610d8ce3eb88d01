"""The config groups `model`, `loss` and `augmentation` of `scene4d train`."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from scene4d.experiments.specs.base import UserPath
from scene4d.utils.validation import Schema

CompileMode = bool | Literal["auto"]
_Probability = Annotated[float, Field(ge=0, le=1)]
_Fraction = Annotated[float, Field(ge=0, lt=1)]


class ModelGroupConfig(Schema):
    """The `model` group: the fields of `ModelConfig`, the initial weights, and how the model is run."""

    image_size: tuple[PositiveInt, PositiveInt]
    image_fit: Literal["stretch", "crop", "pad"]
    encoder: str
    encoder_options: dict[str, Any] | None
    pretrained: bool
    encoder_file: UserPath | None
    layers: PositiveInt
    heads: PositiveInt
    layer_scale: float
    pose_width: PositiveInt
    pose_blocks: PositiveInt
    pose_passes: PositiveInt
    dpt_width: PositiveInt
    decoder_width: PositiveInt
    queries: PositiveInt
    detection_layers: PositiveInt
    bev_layers: PositiveInt
    cubemap_size: PositiveInt
    lpips_weight: NonNegativeFloat
    recompute: bool
    compile: CompileMode
    cross_attention: Literal["factorised", "global"]
    pose_layout: Literal["rig_ego", "per_image"]
    semantics: bool
    deformable: bool
    denoising_groups: NonNegativeInt
    detection_2d: bool
    lifting: Literal["deformable", "lss"]
    cuda_graph: CompileMode
    encoder_taps: NonNegativeInt
    time_embedding: bool
    matching_levels: PositiveInt
    depth_parametrisation: Literal["direct", "focal", "ground"]
    image_skip: bool
    image_queries: NonNegativeInt
    radial_heading: bool
    ego_motion: bool


class LossConfig(Schema):
    """The `loss` group: the fields of `LossWeights`."""

    metric_scale: bool
    depth: NonNegativeFloat
    log_depth: NonNegativeFloat
    points: NonNegativeFloat
    semantics: NonNegativeFloat
    rig_rotation: NonNegativeFloat
    rig_translation: NonNegativeFloat
    ego_rotation: NonNegativeFloat
    ego_translation: NonNegativeFloat
    relative: NonNegativeFloat
    box_class: NonNegativeFloat
    box_regression: NonNegativeFloat
    box_attribute: NonNegativeFloat
    denoising: NonNegativeFloat
    detection_2d: NonNegativeFloat
    occupied: NonNegativeFloat
    lovasz: NonNegativeFloat
    voxel_class: NonNegativeFloat
    dice: NonNegativeFloat
    bev: NonNegativeFloat
    rgb: NonNegativeFloat
    lpips: NonNegativeFloat
    inverse_distance: NonNegativeFloat
    opacity: NonNegativeFloat
    source_rgb: NonNegativeFloat
    normals: NonNegativeFloat
    sky: NonNegativeFloat
    colour_response: NonNegativeFloat


class AugmentationConfig(Schema):
    """The `augmentation` group: the fields of `Augmentation`."""

    zoom: NonNegativeFloat
    colour: _Fraction
    zoom_out: _Fraction
    saturation: _Fraction
    flip: _Probability
    rotation: Annotated[float, Field(ge=0, le=math.pi)]
    scale: _Fraction
    reverse: _Probability
    cameras: NonNegativeInt
    mask_unseen: bool
