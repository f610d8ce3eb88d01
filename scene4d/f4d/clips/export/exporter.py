"""Selection and writing of a predicted clip's exports."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from jaxtyping import Float32
from torch import Tensor

from scene4d.datamodules.driving.recorded import RecordedSource
from scene4d.datamodules.driving.source import DrivingSource
from scene4d.f4d.clips import fusion
from scene4d.f4d.clips.clip import PredictedClip
from scene4d.f4d.clips.export import files
from scene4d.f4d.clips.export.colmap import write_colmap
from scene4d.f4d.clips.export.kinds import EXPORT_KINDS, USUAL_EXPORTS
from scene4d.f4d.clips.export.ncore import import_ncore, write_ncore
from scene4d.f4d.clips.export.video import RenderOptions, write_rendered_images, write_rendered_video
from scene4d.f4d.clips.gaussian_scene import GaussianScene
from scene4d.io.driving import DrivingSample
from scene4d.io.occupancy import write_occupancy
from scene4d.io.ply import write_ply, write_point_cloud
from scene4d.utils.errors import UserError
from scene4d.utils.signals import raise_if_stop_requested
from scene4d.utils.threads import TaskQueue


def resolve_exports(requested_names: Collection[str], tasks: Collection[str]) -> set[str]:
    """Expand `usual` to the usual exports of a model with `tasks`, and check that the others can be written."""
    names = set(requested_names) - {"usual"}
    for name in sorted(names):
        if (task := EXPORT_KINDS[name].task) not in tasks:
            raise UserError(f"export={name} needs the task {task}, but the checkpoint has {', '.join(tasks)}.")
    if "ncore" in names:
        import_ncore()
    if "usual" in requested_names:
        names |= {name for name in USUAL_EXPORTS if EXPORT_KINDS[name].task in tasks}
    return names


@dataclass(frozen=True)
class Exporter:
    """Writes the trajectories, the tracks, and the exports in `names`, which are keys of `EXPORT_KINDS`."""

    source: DrivingSource
    names: Collection[str]
    render_options: RenderOptions = field(default_factory=RenderOptions)
    point_budget: int = 2_000_000  # of the point cloud, and of the Gaussians
    image_size: tuple[int, int] | None = None  # height and width in colmap and ncore; None is as recorded
    device: torch.device | str = "cpu"

    def write(self, clip: PredictedClip, clip_index: int, scene: GaussianScene | None, directory: Path) -> None:
        """Export `clip`, the prediction for the source's clip `clip_index`, into `directory`.

        The exports that use `device` run on the calling thread, and the others beside them.
        """
        paths = {name: directory / EXPORT_KINDS[name].output_name for name in self.names}
        with TaskQueue(1) as frame_queue, TaskQueue(1) as point_queue:
            frame_queue.submit(self._write_frames, clip, paths)
            point_queue.submit(self._write_points, clip, clip_index, paths)
            files.write_trajectories(clip, directory)
            if clip.has_output("boxes"):
                files.write_tracks(clip, directory / "actors.json")
            if "occupancy" in paths:
                write_occupancy(paths["occupancy"], fusion.fuse_occupancy(clip, self.device))
            if scene is not None:
                self._write_scene(scene, paths)

    def is_complete(self, clip: PredictedClip, directory: Path) -> bool:
        """Return whether every file and subdirectory that `write` creates in `directory` exists."""
        names = ["trajectory.txt", "cameras", *(EXPORT_KINDS[name].output_name for name in self.names)]
        if clip.has_output("boxes"):
            names.append("actors.json")
        return all((directory / name).exists() for name in names)

    def _write_frames(self, clip: PredictedClip, paths: dict[str, Path]) -> None:
        if "depth" in paths:
            files.write_depth_images(clip, paths["depth"])
        if "occupancy_frames" in paths:
            files.write_occupancy_frames(clip, paths["occupancy_frames"])

    def _write_points(self, clip: PredictedClip, clip_index: int, paths: dict[str, Path]) -> None:
        if not paths.keys() & {"points", "colmap", "ncore"}:
            return
        points = fusion.fuse_points(clip, self.point_budget)
        if "points" in paths:
            write_point_cloud(paths["points"], points.positions.numpy(), points.colours.numpy())
        if "colmap" in paths:
            write_colmap(clip, paths["colmap"], self._load_samples(clip, clip_index), points)
        if "ncore" in paths:
            readout = self._get_readout(clip, clip_index)
            write_ncore(clip, paths["ncore"], self._load_samples(clip, clip_index), points, readout)

    def _write_scene(self, scene: GaussianScene, paths: dict[str, Path]) -> None:
        if "gaussians" in paths:
            write_ply(paths["gaussians"], fusion.fuse_gaussians(scene, self.point_budget))
        if "images" in paths:
            write_rendered_images(scene, self.render_options, paths["images"])
        if "video" in paths:
            write_rendered_video(scene, self.render_options, paths["video"])

    def _load_samples(self, clip: PredictedClip, clip_index: int) -> Iterator[DrivingSample]:
        size = self._get_image_size(clip, clip_index)
        for frame in clip.timeline.frames.tolist():
            raise_if_stop_requested()
            yield self.source.load(clip_index, [frame], size, ())

    def _get_readout(self, clip: PredictedClip, clip_index: int) -> Float32[Tensor, "c 2"]:
        reader = self.source.unwrap()
        if not isinstance(reader, RecordedSource):
            return torch.zeros(len(clip.camera_names), 2)
        reader_names = reader.get_camera_names(clip_index)
        return reader.readout(clip_index)[[reader_names.index(name) for name in clip.camera_names]]

    def _get_image_size(self, clip: PredictedClip, clip_index: int) -> tuple[int, int]:
        if self.image_size is not None:
            return self.image_size
        recorded_sizes = self.source.get_image_sizes(clip_index)
        if recorded_sizes and isinstance(self.source.unwrap(), RecordedSource):
            return recorded_sizes[0]
        return 2 * clip.camera.height, 2 * clip.camera.width  # generated data has no size of its own
