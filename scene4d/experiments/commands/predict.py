"""`scene4d predict`: turn whole clips into a trajectory, depth, tracks, occupancy and a Gaussian scene."""

import dataclasses
import os
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from scene4d.datamodules.driving.source import DrivingSource
from scene4d.datamodules.driving.validation import validate_sources
from scene4d.experiments.clip_prediction import PredictionPlan, open_checkpoint, predict_on_device, predict_on_devices
from scene4d.experiments.config.instantiate import instantiate_target
from scene4d.experiments.config.unused_keys import validate_keys_are_default
from scene4d.experiments.sources import make_source
from scene4d.experiments.specs.predict import PredictConfig
from scene4d.f4d.checkpoints import Checkpoint
from scene4d.f4d.clips.clip import PredictedClip
from scene4d.f4d.clips.evaluation import ClipEvaluator
from scene4d.f4d.clips.export.exporter import resolve_exports
from scene4d.f4d.clips.export.video import RenderOptions
from scene4d.f4d.clips.factors import ClipFactors, make_clip_factors, read_factors
from scene4d.f4d.clips.pipeline import resolve_assembly_method
from scene4d.f4d.clips.window import WindowOptions
from scene4d.io.files import write_metrics
from scene4d.report.clips import draw_clip_figures
from scene4d.report.console import print_metrics
from scene4d.report.page import FigureImage, write_report
from scene4d.utils.devices import resolve_devices, use_device
from scene4d.utils.errors import make_unknown_choice_error

_MAX_CLIPS_IN_REPORT = 2
_MAX_SUGGESTED_CLIPS = 1000


def run(config: PredictConfig, output_directory: Path) -> None:
    """Predict, export and score each selected clip. Windows and clips that are already on disk are reused."""
    # Without it, fragmentation takes a tenth of a 24 GB card. PyTorch reads the variable at its first allocation.
    if sys.platform == "linux" and "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    devices = resolve_devices(config.device)
    checkpoint = open_checkpoint(config)
    plan = _make_plan(config, checkpoint, output_directory)
    devices = devices[: len(plan.clip_indices)]
    source = plan.source
    has_predicted_poses = config.poses == "predicted"
    evaluator = ClipEvaluator(source, checkpoint.spec, has_predicted_poses, checkpoint.training_data, config.causal)
    figures: dict[str, FigureImage] = {}
    stitch_fallback_counts = []

    def score_clip(clip_index: int, clip: PredictedClip) -> None:
        scene = plan.open_scene(clip, devices[0])
        # A render blends the Gaussians of later timestamps, so a causal run scores none.
        evaluator.update(clip, clip_index, None if config.causal else scene)
        stitch_fallback_counts.append(clip.stitch_fallback_count)
        if clip_index in plan.clip_indices[:_MAX_CLIPS_IN_REPORT]:
            figures.update(draw_clip_figures(clip, scene))

    window_count = sum(map(plan.count_windows, plan.clip_indices))
    with use_device(devices[0]), tqdm(total=window_count, unit="window", disable=None) as progress_bar:
        if len(devices) == 1:
            predict_on_device(plan, checkpoint, plan.clip_indices, devices[0], progress_bar.update, score_clip)
        else:
            predict_on_devices(plan, devices, progress_bar.update, score_clip)

    metrics, protocol = evaluator.compute(output_directory)
    protocol |= _describe_prediction(plan, checkpoint)
    protocol |= _describe_assembly(plan, sum(stitch_fallback_counts))
    protocol["clips"] = f"{len(plan.clip_indices)} of {len(source.clips)}"
    protocol["tracker"] = vars(plan.tracker)
    write_metrics(output_directory, metrics, protocol)
    write_report(output_directory, "Foundation4D on whole clips", metrics, protocol, figures)
    print_metrics(output_directory, metrics)


def _make_plan(config: PredictConfig, checkpoint: Checkpoint, output_directory: Path) -> PredictionPlan:
    """Open the data, and refuse whatever setting does not fit it or the checkpoint before any work is done."""
    tracker = instantiate_target(config.get_tracker_node())
    _validate_head_settings(config, checkpoint)
    source = checkpoint.adapt_source(make_source(config.get_data_node()))
    clip_indices = _select_clips(config.clips, source)
    render = config.render
    render_options = RenderOptions(render.cameras, render.times, render.fps, render.shift, render.zoom)
    for clip_index in clip_indices:
        render_options.get_camera_indices(source.get_camera_names(clip_index))  # raises for an unknown camera
    export_names = resolve_exports(config.export, checkpoint.tasks)
    validate_sources([source])
    options = WindowOptions(**{field.name: getattr(config, field.name) for field in dataclasses.fields(WindowOptions)})
    factors = _read_clip_factors(config, source, options, clip_indices)
    return PredictionPlan(
        config, output_directory, source, clip_indices, options, tracker, factors, export_names, render_options
    )


def _validate_head_settings(config: PredictConfig, checkpoint: Checkpoint) -> None:
    for task, keys in {"det": ["tracker"], "gs": ["render"]}.items():
        if task not in checkpoint.tasks:
            validate_keys_are_default(config, "predict", keys, f"with a checkpoint that lacks the task {task}")


def _select_clips(requested_clips: list[int | str] | None, source: DrivingSource) -> list[int]:
    """Return sorted clip indices. A number that is also a clip's name is taken as the name."""
    if requested_clips is None:
        return list(range(len(source.clips)))
    indices_by_name = {clip.name: index for index, clip in enumerate(source.clips)}
    indices = set()
    for requested in requested_clips:
        if str(requested) in indices_by_name:
            indices.add(indices_by_name[str(requested)])
        elif isinstance(requested, int) and 0 <= requested < len(source.clips):
            indices.add(requested)
        else:
            names = list(indices_by_name)[:_MAX_SUGGESTED_CLIPS]
            raise make_unknown_choice_error(f"clip (the split has {len(source.clips)})", requested, names)
    return sorted(indices)


def _read_clip_factors(
    config: PredictConfig, source: DrivingSource, options: WindowOptions, clip_indices: list[int]
) -> dict[int, ClipFactors]:
    clips = source.clips
    measurements = read_factors(config.factors_file, [clip.name for clip in clips]) if config.factors_file else {}
    factors = {}
    for index in clip_indices:
        frames = options.select_frames(clips[index])
        times_us = clips[index].times_us[frames].tolist()
        factors[index] = make_clip_factors(measurements.get(clips[index].name), frames, times_us)
    return factors


def _describe_prediction(plan: PredictionPlan, checkpoint: Checkpoint) -> dict[str, Any]:
    config = plan.config
    protocol = plan.options.to_dict()
    protocol["image_size"] = list(checkpoint.architecture.image_size)
    protocol["checkpoint"] = config.to_public_dict()["checkpoint"]
    if "gs" in checkpoint.tasks:
        protocol["render_sources"] = config.render.sources
    if config.fp8:
        protocol["fp8"] = True
    return protocol


def _describe_assembly(plan: PredictionPlan, stitch_fallback_count: int) -> dict[str, Any]:
    """Return the protocol of the assembly that ran, which can differ from the one requested."""
    config = plan.config
    source = plan.source
    method = resolve_assembly_method(config.assembly, plan.options)
    protocol: dict[str, Any] = {
        "assembly": method,
        "motion_weight": config.motion_weight if method == "pose_graph_motion" else None,
    }
    if config.bundle_adjustment:
        protocol["bundle_adjustment"] = True
    if stitch_fallback_count:
        protocol["overlaps_aligned_by_poses"] = stitch_fallback_count
    for clip_index, clip_factors in plan.factors.items():
        if clip_factors.loop_edges is not None:
            protocol["loop_closures"] = protocol.get("loop_closures", 0) + len(clip_factors.loop_edges.weight)
        if clip_factors.position_priors is not None and clip_factors.gnss_origin is not None:
            protocol["gnss_fixes"] = protocol.get("gnss_fixes", 0) + len(clip_factors.position_priors.times)
            protocol.setdefault("gnss_origins", {})[source.clips[clip_index].name] = clip_factors.gnss_origin.tolist()
    return protocol
