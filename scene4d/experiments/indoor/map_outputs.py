"""The files that `scene4d map` derives from its map: exports, metrics and the report."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from scene4d.datamodules.generated.room import CLASSES, Room
from scene4d.experiments.indoor.map_input import MapInput
from scene4d.freeocc.evaluation import (
    ALIGNMENT_DESCRIPTIONS,
    compute_tracking_metrics,
    count_occupancy_confusion,
    fit_reference_alignment,
)
from scene4d.freeocc.exports.floor_plan import SCALE_ADVICE, build_floor_plan
from scene4d.freeocc.mapper import Mapper
from scene4d.freeocc.mapping.floor_detection import estimate_camera_height
from scene4d.freeocc.projection.projector import grid_around, project
from scene4d.freeocc.semantics.vlm_vocabulary import VlmTagger
from scene4d.freeocc.vocabulary_selection import select_vocabulary
from scene4d.io import nav2
from scene4d.io.occupancy import FREE, OCCUPIED, Occupancy, write_occupancy
from scene4d.report.maps import draw_map_figures, draw_occupancy_comparison, draw_trajectory_figures, make_object_tables
from scene4d.report.page import FigureImage, TableRows
from scene4d.report.problems import describe_untracked_frames
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)

_MAX_VLM_VIEW_COUNT = 24  # keyframes that a vision-language model is shown


@dataclass
class MapSummary:
    """The content of `metrics.json` and `report.html`."""

    metrics: dict[str, float] = field(default_factory=dict)
    protocol: dict[str, Any] = field(default_factory=dict)
    figures: dict[str, FigureImage] = field(default_factory=dict)
    tables: dict[str, TableRows] = field(default_factory=dict)


def has_open_vocabulary(mapper: Mapper) -> bool:
    language = mapper.map.language
    return language is not None and language.prompt_config is not None


def export_occupancy(
    output_directory: Path, mapper: Mapper, voxel_size: float, selects_labels: bool, tagger: VlmTagger | None = None
) -> Occupancy:
    """Write `occupancy.npz`. With `selects_labels`, an open vocabulary is reduced to the words that the map shows."""
    scene_map = mapper.map
    if selects_labels and has_open_vocabulary(mapper):
        candidates = None
        if tagger is not None:
            keyframes = scene_map.keyframes[:: -(-len(scene_map.keyframes) // _MAX_VLM_VIEW_COUNT)]
            progress = tqdm(keyframes, "Tagging", unit="view", disable=not logger.isEnabledFor(logging.INFO))
            candidates = tagger.build_vocabulary(keyframe.decode_image() for keyframe in progress)
        labels = select_vocabulary(scene_map, candidates)
        occupancy = project(scene_map, grid_around(scene_map.extent(), voxel_size), labels, mapper.rule, mapper.device)
        logger.info("Labels, the largest first: %s.", ", ".join(occupancy.names))
    else:
        occupancy = mapper.occupancy()
    write_occupancy(output_directory / "occupancy.npz", occupancy)
    return occupancy


def export_nav2_map(output_directory: Path, mapper: Mapper) -> str:
    """Write the Nav2 map. Return its file name, or the reason why there is none."""
    path = output_directory / nav2.FILE_NAME
    try:
        floor_plan = build_floor_plan(mapper.map)
    except UserError as error:
        for stale_path in (path, path.with_suffix(".pgm")):  # from an earlier attempt with fewer frames
            stale_path.unlink(missing_ok=True)
        if mapper.map.metric:
            logger.info("There is no Nav2 map. %s", error)
        return str(error)
    nav2.write_nav2(path, floor_plan)
    return nav2.FILE_NAME


def report_camera_height(mapper: Mapper) -> float | None:
    """Log and return the camera's median height above the floor in metres; None if it is unknown."""
    if not mapper.map.metric:
        logger.warning("The scale is arbitrary: lengths are not in metres. %s", SCALE_ADVICE)
        return None
    try:
        height = estimate_camera_height(mapper.map)
    except UserError:
        logger.info("Camera height: unknown, since no floor was found.")
        return None
    logger.info("Camera height: %.2f m above the floor.", height)
    return round(height, 3)


def summarise_map(mapper: Mapper, frames: MapInput, occupancy: Occupancy, elapsed_seconds: float) -> MapSummary:
    """Measure the finished map, against the reference poses and the ground truth where the input has them."""
    scene_map = mapper.map
    poses = dict(sorted(mapper.trajectory().items()))
    reference_poses = frames.poses
    if _are_poses_given(poses, reference_poses):
        reference_poses = {}  # there is no error to measure
    summary = MapSummary()
    summary.metrics = compute_tracking_metrics(poses, reference_poses, len(frames)) | {
        "map/keyframes": len(scene_map.keyframes),
        "map/gaussians": len(scene_map.gaussians),
        "map/occupied_voxels": int((occupancy.state == OCCUPIED).sum()),
        "map/free_voxels": int((occupancy.state == FREE).sum()),
        "speed/frames_per_s": len(frames) / elapsed_seconds,
    }
    untracked_indices = [index for index in range(len(frames)) if index not in poses]
    if untracked_indices:
        logger.warning("%s", describe_untracked_frames(untracked_indices, len(frames)))
    summary.protocol = {"layout": frames.layout, "frames": len(frames), "untracked frames": untracked_indices}
    objects = []
    if scene_map.language is not None:
        objects = mapper.objects()
        summary.metrics["objects/count"] = len(objects)
    summary.tables = make_object_tables(objects, scene_map.metric)
    summary.figures = draw_map_figures(scene_map, occupancy, mapper.device, objects)
    summary.figures |= draw_trajectory_figures(poses, reference_poses, scene_map.metric)
    if isinstance(frames, Room):
        _score_room(mapper, frames, summary)
    elif frames.check_report is not None:
        summary.protocol |= frames.check_report.to_protocol()
    return summary


def _are_poses_given(poses: dict[int, np.ndarray], reference_poses: dict[int, np.ndarray]) -> bool:
    """Return whether `poses` are the reference poses, in their own frame or moved rigidly as by `frame=floor`."""
    if not poses.keys() <= reference_poses.keys():
        return False
    world_from_references = np.array([pose @ np.linalg.inv(reference_poses[index]) for index, pose in poses.items()])
    return np.allclose(world_from_references, world_from_references[:1], rtol=1e-12, atol=1e-7)


def _score_room(mapper: Mapper, room: Room, summary: MapSummary) -> None:
    ground_truth = room.compute_observed_ground_truth()
    scene_map = mapper.map
    alignment = fit_reference_alignment(mapper.trajectory(), room.poses, "poses", scene_map.metric)
    class_names = CLASSES if scene_map.language else None
    predicted = project(scene_map.transform(alignment), ground_truth.grid, class_names, mapper.rule, mapper.device)
    metrics = count_occupancy_confusion(predicted, ground_truth, CLASSES).compute()
    if class_names is None:
        geometry_names = ("occupancy/iou", "occupancy/precision", "occupancy/recall")
        metrics = {name: value for name, value in metrics.items() if name in geometry_names}
    summary.metrics |= metrics
    summary.protocol["truth"] = "the surfaces that the walk shows, at 8 cm"
    summary.protocol["alignment"] = ALIGNMENT_DESCRIPTIONS["poses"]
    reference_poses = np.array(list(room.poses.values()))
    figure = draw_occupancy_comparison(reference_poses, predicted, ground_truth.to_occupancy(CLASSES))
    summary.figures["The map (left) and the ground truth (right)"] = figure
