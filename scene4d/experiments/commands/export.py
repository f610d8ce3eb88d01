"""`scene4d export`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import numpy as np
import torch

from scene4d.experiments.indoor.map_outputs import MapSummary
from scene4d.experiments.launch.run_directory import DONE_FILE
from scene4d.experiments.specs.export import ExportConfig, Format
from scene4d.freeocc.exports.esdf import compute_esdf
from scene4d.freeocc.exports.floor_frame import transform_to_floor_frame
from scene4d.freeocc.exports.floor_plan import SCALE_ADVICE
from scene4d.freeocc.exports.mesh import build_mesh
from scene4d.freeocc.mapping.floor_detection import find_floor
from scene4d.freeocc.mapping.scene_map import SceneMap
from scene4d.freeocc.objects import json_file
from scene4d.freeocc.projection.projector import grid_around, project
from scene4d.freeocc.query import COARSE_VOXEL_SIZE, MapIndex
from scene4d.freeocc.storage import load_map
from scene4d.freeocc.vocabulary_selection import select_vocabulary
from scene4d.io import esdf, mesh
from scene4d.io.files import write_metrics
from scene4d.io.occupancy import Occupancy, read_occupancy
from scene4d.report.console import print_metrics
from scene4d.report.maps import draw_gaussian_top_view, draw_object_figures, make_object_tables
from scene4d.report.meshes import draw_mesh_figures
from scene4d.report.page import write_report
from scene4d.utils.devices import resolve_device
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)


def run(config: ExportConfig, output_directory: Path) -> None:
    """Write the requested files of a saved map, and their report."""
    device = resolve_device(config.device)
    scene_map = load_map(config.map, device)
    formats = _select_formats(config, scene_map)
    stored_occupancy = read_occupancy(config.occupancy_path) if config.occupancy_path else None
    summary = MapSummary(protocol={"map": str(config.map), "formats": formats, "frame": config.frame})
    summary.protocol["unit"] = "m" if scene_map.metric else "arbitrary"
    if config.frame == "floor":
        floor = find_floor(scene_map, config.up, config.camera_height)
        scene_map, floor_from_world = transform_to_floor_frame(scene_map, floor)
        summary.protocol["floor_from_world"] = floor_from_world.round(9).tolist()

    if "mesh" in formats:
        names = config.classes or _select_classes(scene_map, stored_occupancy)
        _export_mesh(output_directory, scene_map, config.mesh_voxel_size, names, summary)
    if "esdf" in formats:
        _export_esdf(output_directory, _get_occupancy(config, scene_map, stored_occupancy, device), summary)
    if "objects" in formats:
        objects = MapIndex(scene_map).list_objects()
        json_file.write_objects(output_directory / json_file.FILE_NAME, objects, scene_map.metric)
        summary.metrics["objects/count"] = len(objects)
        summary.figures |= draw_object_figures(*draw_gaussian_top_view(scene_map), objects)
        summary.tables = make_object_tables(objects, scene_map.metric)
    write_metrics(output_directory, summary.metrics, summary.protocol)
    title = f"Export of {config.map}"
    write_report(output_directory, title, summary.metrics, summary.protocol, summary.figures, tables=summary.tables)
    print_metrics(output_directory, summary.metrics)


def _select_formats(config: ExportConfig, scene_map: SceneMap) -> list[str]:
    """Return the formats to write. One that the map cannot give is refused if it was requested, and else skipped."""
    reasons = {}
    if not scene_map.metric:
        reasons["esdf"] = f"this map's scale is arbitrary. {SCALE_ADVICE}"
    if scene_map.language is None:
        reasons["objects"] = "this map has no semantics. Map again without semantics=none."
    requested_formats: Sequence[str] = config.formats or (["esdf"] if config.voxel_size else [])
    for name, reason in reasons.items():
        if name in requested_formats:
            raise UserError(f"The format {name} cannot be exported from {config.map}, because {reason}")
        if config.formats is None:
            logger.info("The format %s is left out, because %s", name, reason)
    return [name for name in get_args(Format) if name in (config.formats or [name]) and name not in reasons]


def _select_classes(scene_map: SceneMap, stored_occupancy: Occupancy | None) -> Sequence[str] | None:
    """Return the labels of `occupancy.npz`, or those that `scene4d map` would choose for it."""
    if scene_map.language is None:
        return None
    if stored_occupancy is not None and stored_occupancy.names:
        return stored_occupancy.names
    return select_vocabulary(scene_map, None) if scene_map.language.prompt_config else None


def _get_occupancy(
    config: ExportConfig, scene_map: SceneMap, stored_occupancy: Occupancy | None, device: torch.device
) -> Occupancy:
    """Return the stored occupancy if it is current and on the requested grid, and else project the map."""
    voxel_size = config.voxel_size or (stored_occupancy.grid.voxel_size if stored_occupancy else COARSE_VOXEL_SIZE)
    if stored_occupancy and config.occupancy_path and config.frame == "trajectory":
        # An unfinished run saves its map more often than its occupancy.
        is_current = config.occupancy_path.with_name(DONE_FILE).exists()
        if is_current and voxel_size == stored_occupancy.grid.voxel_size:
            return stored_occupancy
    return project(scene_map, grid_around(scene_map.extent(), voxel_size), device=device)


def _export_mesh(
    output_directory: Path,
    scene_map: SceneMap,
    voxel_size: float | None,
    names: Sequence[str] | None,
    summary: MapSummary,
) -> None:
    surface = build_mesh(scene_map, voxel_size, names)
    mesh.write_mesh(output_directory / mesh.FILE_NAME, surface)
    summary.metrics |= {"mesh/vertices": len(surface.vertices), "mesh/faces": len(surface.faces)}
    summary.figures |= draw_mesh_figures(surface, scene_map.world_from_cameras, scene_map.metric)
    summary.protocol |= {"mesh voxel size": voxel_size or scene_map.spacing, "classes": list(surface.names)}


def _export_esdf(output_directory: Path, occupancy: Occupancy, summary: MapSummary) -> None:
    field = compute_esdf(occupancy)
    esdf.write_esdf(output_directory / esdf.FILE_NAME, field)
    is_known = ~np.isnan(field.distance)
    summary.metrics["esdf/known_m3"] = float(is_known.sum()) * field.grid.voxel_size**3
    summary.metrics["esdf/max_distance_m"] = float(field.distance.max(initial=0, where=is_known))
    summary.protocol["voxel size"] = field.grid.voxel_size
