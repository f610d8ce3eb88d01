"""`scene4d map`: open and check the input, build the mapper, map, and export."""

import logging
from contextlib import ExitStack, suppress
from pathlib import Path

from scene4d.datamodules.generated.room import Room
from scene4d.datamodules.indoor.recording_reader import Recording
from scene4d.experiments.indoor import map_outputs
from scene4d.experiments.indoor.factory import (
    build_mapper,
    build_semantics,
    build_slam,
    describe_projection,
    load_continued_map,
)
from scene4d.experiments.indoor.map_input import MapInput, check_input, open_input
from scene4d.experiments.indoor.mapping_session import MappingSession
from scene4d.experiments.specs.map import MapConfig
from scene4d.freeocc.evaluation import describe_semantics
from scene4d.freeocc.mapper import Mapper
from scene4d.freeocc.projection.projector import validate_voxel_size
from scene4d.freeocc.semantics.vlm_vocabulary import VlmTagger
from scene4d.freeocc.slam.interface import close_slam
from scene4d.io.files import write_metrics
from scene4d.io.ply import write_ply
from scene4d.report.console import print_metrics
from scene4d.report.maps import draw_map_figures
from scene4d.report.page import write_report
from scene4d.report.viewer.live import LiveView
from scene4d.utils.devices import resolve_device
from scene4d.utils.errors import UserError
from scene4d.utils.resource_errors import is_out_of_memory
from scene4d.utils.signals import raise_if_stop_requested

logger = logging.getLogger(__name__)


def run(config: MapConfig, output_directory: Path) -> None:
    device = resolve_device(config.device)
    voxel_size = validate_voxel_size(config.voxel_size)
    classes = None if config.classes == "all" else config.classes
    frames = open_input(config)
    mode = "mono" if isinstance(frames, Recording) and frames.manifest.is_colour_only else config.mode

    with ExitStack() as exit_stack:
        slam = build_slam(config.slam, mode, device)
        exit_stack.callback(close_slam, slam)
        frames = check_input(config, frames, slam, mode)
        saved_map = load_continued_map(config.map, config.mapper, device)
        semantics = build_semantics(config.semantics, device, isinstance(frames, Room))
        mapper = build_mapper(
            config, semantics, device, slam, voxel_size=voxel_size, classes=classes, scene_map=saved_map
        )
        exit_stack.callback(mapper.close)
        tagger = _load_tagger(config, mapper)
        view = LiveView(config.view, mapper, voxel_size, classes)
        exit_stack.callback(view.close)

        session = MappingSession(
            mapper, frames, output_directory, config.save_interval, view.update, config.frame == "floor"
        )
        session.run()
        if not session.is_complete:
            _export_partial_map(config, output_directory, mapper, session, len(frames))
        raise_if_stop_requested()  # first, since finishing a few frames may fail for no other reason
        if session.error is not None:
            raise session.error

        logger.info("The map is saved in %s. Writing its exports and report.", output_directory)
        _export_map(config, output_directory, mapper, frames, mode, tagger, session.elapsed_seconds)
        session.remove_snapshot()
        view.serve_saved_map(output_directory)


def _load_tagger(config: MapConfig, mapper: Mapper) -> VlmTagger | None:
    """Load the vision-language model before mapping, so that a wrong name costs no time."""
    if not config.vlm:
        return None
    if not map_outputs.has_open_vocabulary(mapper):
        raise UserError(f"vlm={config.vlm} needs semantics that answer any text, such as semantics=default.")
    return VlmTagger(config.vlm, device=mapper.device)


def _export_map(
    config: MapConfig,
    output_directory: Path,
    mapper: Mapper,
    frames: MapInput,
    mode: str,
    tagger: VlmTagger | None,
    elapsed_seconds: float,
) -> None:
    write_ply(output_directory / "gaussians.ply", mapper.map.get_world_gaussians())
    camera_height = map_outputs.report_camera_height(mapper)
    nav2_status = map_outputs.export_nav2_map(output_directory, mapper)
    selects_labels = config.classes is None
    occupancy = map_outputs.export_occupancy(output_directory, mapper, config.voxel_size, selects_labels, tagger)
    summary = map_outputs.summarise_map(mapper, frames, occupancy, elapsed_seconds)

    protocol = {"input": config.input, **summary.protocol, **mapper.slam.protocol, "mode": mode, "frame": config.frame}
    protocol |= describe_projection(config.projection) | describe_semantics(mapper.semantics)
    protocol |= {"voxel size": config.voxel_size, "classes": list(occupancy.names), "device": str(mapper.device)}
    protocol |= {"camera height": camera_height, "Nav2 map": nav2_status}
    optional_entries = {
        "classes named by": config.vlm,
        "continued map": config.map and str(config.map),
        "pose convention": config.poses.model_dump(exclude_none=True),
    }
    protocol |= {key: value for key, value in optional_entries.items() if value}
    write_metrics(output_directory, summary.metrics, protocol)
    title = f"FreeOcc map of {config.input}"
    write_report(output_directory, title, summary.metrics, protocol, summary.figures, tables=summary.tables)
    if isinstance(frames, Room):
        print(f"Scores on a generated room (semantics: {protocol['semantics']}):")
    print_metrics(output_directory, summary.metrics)


def _export_partial_map(
    config: MapConfig, output_directory: Path, mapper: Mapper, session: MappingSession, total_frame_count: int
) -> None:
    if not session.has_saved_map:
        return
    counts = (session.frame_count, total_frame_count)
    logger.warning("Stopped after %d of %d frames. The map so far is in %s.", *counts, output_directory)
    if session.error is not None and is_out_of_memory(session.error):
        return  # the exports need more memory, and numba aborts the process if it gets none
    write_ply(output_directory / "gaussians.ply", mapper.map.get_world_gaussians())
    map_outputs.export_nav2_map(output_directory, mapper)
    with suppress(UserError):  # a limit that stopped the mapping may stop the projection too
        occupancy = map_outputs.export_occupancy(output_directory, mapper, config.voxel_size, config.classes is None)
        title = f"FreeOcc map of {config.input}, stopped after {session.frame_count} frames"
        write_report(output_directory, title, {}, {}, draw_map_figures(mapper.map, occupancy, mapper.device))
