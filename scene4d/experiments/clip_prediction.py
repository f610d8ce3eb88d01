"""The work of `scene4d predict` up to each clip's exports: on one device, or in one process per device."""

import copy
import logging
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from logging.handlers import QueueHandler
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import torch

from scene4d.datamodules.driving.source import DrivingSource
from scene4d.experiments.specs.predict import PredictConfig
from scene4d.f4d.checkpoints import Checkpoint, read_checkpoint
from scene4d.f4d.clips.clip import CLIP_FILE_NAME, PredictedClip
from scene4d.f4d.clips.export.exporter import Exporter
from scene4d.f4d.clips.export.files import escape_file_name
from scene4d.f4d.clips.export.stream import write_stream_file
from scene4d.f4d.clips.export.video import RenderOptions
from scene4d.f4d.clips.factors import ClipFactors
from scene4d.f4d.clips.gaussian_scene import GaussianScene
from scene4d.f4d.clips.pipeline import ClipBuilder, predict_clips
from scene4d.f4d.clips.predictor import ClipPredictor
from scene4d.f4d.clips.window import WindowOptions
from scene4d.f4d.clips.window_cache import WindowCache
from scene4d.io.provenance import flatten_config
from scene4d.tracking.tracker import MultiObjectTracker
from scene4d.utils.devices import use_device
from scene4d.utils.processes import Report, start_workers

OnClip = Callable[[int, PredictedClip], None]

# Even from its cache, torch.compile takes longer than it saves on fewer pixels than 1,000 of the paper's images have.
_MIN_COMPILED_PIXELS = 1000 * 1036**2
_MIN_UNCOMPILED_GPU_BYTES = 36 * 2**30  # compiled blocks also need less memory, which a smaller GPU depends on


@dataclass(frozen=True)
class PredictionPlan:
    """A validated run of `scene4d predict`. It is pickled into the processes of further devices."""

    config: PredictConfig
    output_directory: Path
    source: DrivingSource
    clip_indices: Sequence[int]  # increasing
    options: WindowOptions
    tracker: MultiObjectTracker
    factors: Mapping[int, ClipFactors]
    export_names: set[str]
    render_options: RenderOptions

    @property
    def windows_root(self) -> Path:
        """The directory with one subdirectory of windows for each clip."""
        return self.config.windows_dir or self.output_directory / "windows"

    def get_windows_directory(self, clip_index: int) -> Path:
        """Return the directory of a clip's windows."""
        return self.windows_root / escape_file_name(self.source.clips[clip_index].name)

    def get_clip_directory(self, clip_index: int) -> Path:
        """Return the directory of a clip's exports."""
        if len(self.clip_indices) == 1:
            return self.output_directory
        return self.output_directory / "clips" / escape_file_name(self.source.clips[clip_index].name)

    def count_windows(self, clip_index: int) -> int:
        """Return the number of a clip's windows, stored or not."""
        return len(self.options.plan_windows(self.source.clips[clip_index]))

    def open_scene(self, clip: PredictedClip, device: torch.device) -> GaussianScene | None:
        """Return the clip's Gaussians, if the model predicts any."""
        return GaussianScene(clip, self.config.render.sources, device) if clip.has_output("gaussians") else None


def open_checkpoint(config: PredictConfig) -> Checkpoint:
    """Read the checkpoint of `config`, for its image size."""
    return read_checkpoint(config.checkpoint).with_image_size(config.image_size)


def predict_on_device(
    plan: PredictionPlan,
    checkpoint: Checkpoint,
    clip_indices: Sequence[int],
    device: torch.device,
    on_window: Callable[[], object],
    on_clip: OnClip,
) -> None:
    """Predict and export `clip_indices` in this process. Both callbacks run on background threads, in order."""
    config = plan.config
    source = _serialise_loads(plan.source)
    predictor = ClipPredictor(checkpoint.build_model(share_weights=True), source, plan.options)
    directories = {index: plan.get_windows_directory(index) for index in clip_indices}
    predictor.prefetch_clip(clip_indices[0], directories[clip_indices[0]])
    exporter = Exporter(
        source, plan.export_names, plan.render_options, config.export_points, config.export_size, device
    )

    def report_window(clip_index: int, segment: PredictedClip) -> None:
        if config.stream:
            write_stream_file(segment, plan.get_clip_directory(clip_index) / "stream", plan.tracker.min_score)
        on_window()

    def make_builder(clip_index: int) -> ClipBuilder:
        assembly = (config.assembly, config.motion_weight, plan.factors[clip_index])
        report = partial(report_window, clip_index)
        return ClipBuilder(predictor, clip_index, plan.tracker, *assembly, report, config.bundle_adjustment)

    def export_clip(clip_index: int, clip: PredictedClip) -> None:
        directory = plan.get_clip_directory(clip_index)
        if not (clip.is_saved_in(directory) and exporter.is_complete(clip, directory)):
            # The clip's file is written last, and so marks its exports as complete and current.
            (directory / CLIP_FILE_NAME).unlink(missing_ok=True)
            exporter.write(clip, clip_index, plan.open_scene(clip, device), directory)
            clip.save(directory)
        on_clip(clip_index, clip)

    with use_device(device):
        with ThreadPoolExecutor(1) as pool:  # the weights are hashed while they are copied to the device
            cache = pool.submit(WindowCache, plan.windows_root, predictor, checkpoint, _get_window_settings(config))
            predictor.model.to(device)
        if predictor.uses_bfloat16 and not config.fp8:
            predictor.model.convert_backbone_to_bfloat16()
        compile = _resolve_compile(config.compile, predictor, directories)
        predictor.model.set_runtime(config.attention, compile=compile, fp8=config.fp8)
        predict_clips(predictor, directories, cache.result(), make_builder, export_clip)


def predict_on_devices(
    plan: PredictionPlan, devices: Sequence[torch.device], on_window: Callable[[], object], on_clip: OnClip
) -> None:
    """Divide the clips between one process per device. `on_clip` runs in this process, in the order of the clips."""
    shards = divide_clips({index: plan.count_windows(index) for index in plan.clip_indices}, len(devices))
    thread_count = max(torch.get_num_threads() // len(devices), 1)
    log_level = logging.getLogger("scene4d").getEffectiveLevel()
    arguments = [(plan, shard, device, thread_count, log_level) for shard, device in zip(shards, devices, strict=True)]
    waiting_indices = list(plan.clip_indices)
    exported_indices = set()
    with start_workers(_run_worker, arguments) as reports:
        for report in reports:
            if report is None:
                on_window()
            elif isinstance(report, logging.LogRecord):
                logging.getLogger(report.name).handle(report)
            else:
                exported_indices.add(report)
            while waiting_indices and waiting_indices[0] in exported_indices:
                clip_index = waiting_indices.pop(0)
                on_clip(clip_index, PredictedClip.open(plan.get_clip_directory(clip_index)))


def divide_clips(window_counts: Mapping[int, int], shard_count: int) -> list[list[int]]:
    """Give each clip, in order, to the shard with the fewest windows so far."""
    shards: list[list[int]] = [[] for _ in range(shard_count)]
    totals = [0] * shard_count
    for clip_index, window_count in window_counts.items():
        shard_index = totals.index(min(totals))
        shards[shard_index].append(clip_index)
        totals[shard_index] += window_count
    return shards


def _run_worker(
    report: Report, plan: PredictionPlan, clip_indices: list[int], device: torch.device, thread_count: int, level: int
) -> None:
    """Report None for each window, the index of each exported clip, and log records."""
    torch.set_num_threads(thread_count)
    checkpoint = open_checkpoint(plan.config)
    package_logger = logging.getLogger("scene4d")
    package_logger.setLevel(level)
    package_logger.addHandler(QueueHandler(SimpleNamespace(put_nowait=report)))  # type: ignore[arg-type]
    predict_on_device(plan, checkpoint, clip_indices, device, partial(report, None), lambda index, _: report(index))


def _serialise_loads(source: DrivingSource) -> DrivingSource:
    """Return a copy whose `load` runs on one thread at a time: a user's source need not be thread-safe."""
    lock = threading.Lock()

    def load(*arguments: Any, **keywords: Any) -> Any:
        with lock:
            return source.load(*arguments, **keywords)

    locked_source = copy.copy(source)
    locked_source.load = load  # type: ignore[method-assign]
    return locked_source


def _resolve_compile(
    requested: bool | Literal["auto"], predictor: ClipPredictor, directories: Mapping[int, Path]
) -> bool | Literal["auto"]:
    """Turn `auto` off for a job that is too short to gain from it."""
    device = predictor.device
    if requested != "auto" or device.type != "cuda" or predictor.options.causal:
        return requested
    if torch.cuda.get_device_properties(device).total_memory < _MIN_UNCOMPILED_GPU_BYTES:
        return requested
    image_count = sum(
        len(span) * len(predictor.source.get_camera_names(clip_index))
        for clip_index, directory in directories.items()
        for span in predictor.find_missing_windows(clip_index, directory)
    )
    return (
        requested if image_count * math.prod(predictor.model.architecture.image_size) >= _MIN_COMPILED_PIXELS else False
    )


def _get_window_settings(config: PredictConfig) -> dict[str, Any]:
    """Return the keys, besides `WindowOptions`, that determine the windows. A dataset may move without changing."""
    settings = flatten_config({"data": config.get_data_node(public=True), "fp8": config.fp8})
    return {key: value for key, value in settings.items() if not key.endswith(".root")}
