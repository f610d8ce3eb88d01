"""`scene4d label`: dense depth, occupancy and image semantics from LiDAR."""

import logging
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm

from scene4d.datamodules.driving.validation import validate_sources
from scene4d.experiments.config.instantiate import instantiate_target
from scene4d.experiments.sources import Purpose, make_sources_by_rig
from scene4d.experiments.specs.label import LabelConfig
from scene4d.geometry.grids import VoxelGrid
from scene4d.io.files import write_metrics
from scene4d.labelling.instance_masks import SamSegmenter
from scene4d.labelling.pipeline import Labeller, LabellingConfig
from scene4d.labelling.quality import measure_label_quality
from scene4d.labelling.semantic_masks import DatasetMasks, DirectoryMasks, MaskSource, SegmenterMasks
from scene4d.report.console import print_metrics
from scene4d.report.labels import draw_label_figures
from scene4d.report.page import write_report
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)


def run(config: LabelConfig, output_directory: Path) -> None:
    labellers = _make_labellers(config, output_directory)
    for labeller in labellers:  # so that a changed clip is refused before any other is labelled
        for clip in range(len(labeller.source.clips)):
            labeller.validate_clip(clip)
    if config.workers == 1:
        _label_shard(labellers, 0, 1)
    else:
        _label_in_processes(labellers, config.workers)
    metrics = _write_results(labellers, config.checks, output_directory)
    print_metrics(output_directory, metrics)
    logger.info("To train on these labels, add: data.labels_dir=%s", output_directory)


def _make_labellers(config: LabelConfig, output_directory: Path) -> list[Labeller]:
    """Return a labeller for each set of cameras in each distinct split, the validation split first."""
    data = config.data
    has_one_split = data.get("split") or data.get("train_split") == data.get("val_split")
    purposes: list[Purpose] = ["val"] if has_one_split else ["val", "train"]
    sources = [source for purpose in purposes for source in make_sources_by_rig(data, purpose)]
    validate_sources(sources)

    grid = VoxelGrid(config.grid.origin, config.grid.voxel_size, config.grid.shape) if config.grid else None
    labelling_config = LabellingConfig(config.size, grid, config.frames, config.fill, config.actor_scans)
    masks: MaskSource | None = None
    if config.masks_dir:
        masks = DirectoryMasks(config.masks_dir)
    elif config.segmenter:
        masks = SegmenterMasks(partial(instantiate_target, config.segmenter), config.prompts or {})
    instance_segmenter = SamSegmenter(config.sam) if config.sam else None
    labellers = [Labeller(source, output_directory, labelling_config, masks, instance_segmenter) for source in sources]
    if config.masks_dir and all(isinstance(labeller.masks, DatasetMasks) for labeller in labellers):
        raise UserError(f"masks_dir={config.masks_dir} has no effect: the dataset has its own image semantics.")
    return labellers


def _label_shard(labellers: list[Labeller], worker_index: int, worker_count: int) -> None:
    clips = [(labeller, clip) for labeller in labellers for clip in range(len(labeller.source.clips))]
    for labeller, clip in tqdm(clips[worker_index::worker_count], "Labelling", unit="clip", position=worker_index):
        labeller.label_clip(clip)


def _label_in_processes(labellers: list[Labeller], worker_count: int) -> None:
    """An error or a signal ends all workers at once. Their writes are atomic, so nothing is lost."""
    other_children = set(multiprocessing.active_children())
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(worker_count, context, _initialise_worker, (worker_count,)) as pool:
        try:
            futures = [pool.submit(_label_shard, labellers, index, worker_count) for index in range(worker_count)]
            for future in as_completed(futures):
                future.result()
        except BaseException:
            for worker in set(multiprocessing.active_children()) - other_children:
                worker.terminate()
            raise


def _initialise_worker(worker_count: int) -> None:
    torch.set_num_threads(max(torch.get_num_threads() // worker_count, 1))
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """The parent holds the lock of the output directory, so a worker must not outlive it."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _write_results(labellers: list[Labeller], checked_frame_count: int, output_directory: Path) -> dict[str, float]:
    """Write `metrics.json` and `report.html` from the first clip, and return the metrics."""
    first = labellers[0]
    metrics = measure_label_quality(first, 0, checked_frame_count) if checked_frame_count else {}
    metrics["labels/frames"] = sum(
        len(labeller.select_frames(clip)) for labeller in labellers for clip in range(len(labeller.source.clips))
    )
    protocol = first.source.protocol | first.directory.origin | {"checked_on": first.source.clips[0].name}
    write_metrics(output_directory, metrics, protocol)
    frames = first.select_frames(0)
    middle_frame = frames[len(frames) // 2]
    images = first.load_frame(0, middle_frame).images[0]
    figures = draw_label_figures(images, first.directory, *first.get_label_key(0, middle_frame))
    write_report(output_directory, "Labels", metrics, protocol, figures)
    return metrics
