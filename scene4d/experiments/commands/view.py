"""`scene4d view`: serve a map or the clips of a prediction to a browser."""

from pathlib import Path

from scene4d.experiments.config.unused_keys import validate_keys_are_default
from scene4d.experiments.specs.view import ViewConfig
from scene4d.f4d.clips.clip import CLIP_FILE_NAME
from scene4d.freeocc.projection.projector import validate_voxel_size
from scene4d.freeocc.storage import FILE_NAME as MAP_FILE_NAME
from scene4d.report.viewer.base import Viewer
from scene4d.report.viewer.clips import ClipViewer
from scene4d.report.viewer.map_snapshot import MapSnapshot
from scene4d.report.viewer.maps import MapViewer
from scene4d.utils.devices import resolve_device
from scene4d.utils.errors import UserError


def run(config: ViewConfig, output_directory: Path) -> None:
    """Serve until Ctrl-C."""
    open_viewer(config).serve_forever()


def open_viewer(config: ViewConfig) -> Viewer:
    """Start the viewer that fits `config.run`. The caller closes it."""
    if not config.run.exists():
        raise UserError(f"{config.run} does not exist.")
    path = config.run.parent if config.run.name in (CLIP_FILE_NAME, MAP_FILE_NAME) else config.run
    title = path.resolve().name
    options = config.model_dump(include={"port", "budget", "min_score"}, exclude_none=True)
    if clip_files := [*path.glob(CLIP_FILE_NAME), *sorted(path.glob(f"clips/*/{CLIP_FILE_NAME}"))]:
        if config.text:
            raise UserError(f"text={config.text} searches a map, but {path} holds a predicted clip.")
        validate_keys_are_default(config, "view", ["voxel_size", "robot_radius"], "on a predicted clip")
        return ClipViewer(title, [file.parent.resolve() for file in clip_files], **options)
    if path.is_dir() and not (path / MAP_FILE_NAME).exists():
        hint = " Its report.html opens in any browser." if (path / "report.html").exists() else ""
        raise UserError(
            f"{path} has nothing to view: no {MAP_FILE_NAME} from `scene4d map`, "
            f"and no {CLIP_FILE_NAME} from `scene4d predict`.{hint}"
        )
    if config.min_score == 0:
        raise UserError("min_score must be above 0 for a map, since everything would match, got 0.")
    voxel_size = validate_voxel_size(config.voxel_size)
    snapshot = MapSnapshot.open(path, resolve_device(config.device))
    viewer = MapViewer(
        title, voxel_size=voxel_size, text=config.text or "", robot_radius=config.robot_radius, **options
    )
    viewer.show_snapshot(snapshot)
    return viewer
