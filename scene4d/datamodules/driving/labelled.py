"""A source combined with the output of `scene4d label`."""

import dataclasses
import logging
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from scene4d.datamodules.driving.camera_order import SourceWrapper, reorder_cameras
from scene4d.datamodules.driving.pixels import resize_labels
from scene4d.datamodules.driving.selection import merge_camera_names
from scene4d.datamodules.driving.source import DrivingSource, LabelKind
from scene4d.geometry.se3_torch import invert_pose
from scene4d.io.driving import IGNORE_LABEL, DrivingSample
from scene4d.io.labels import ClipSummary, LabelDirectory
from scene4d.io.provenance import Provenance
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)


class LabelledSource(SourceWrapper):
    """Dense depth replaces the single scan. Semantics and occupancy are added only to a dataset that has none.

    Args:
        source: The dataset that was labelled. Its cameras may be in another order, or a subset with the reference.
        labels_dir: The output directory of `scene4d label`.
        levelled: Give poses that were recorded without elevation the elevation that labelling estimated.

    Raises:
        UserError: A clip has no labels, or its data or calibration has changed since it was labelled.
    """

    def __init__(self, source: DrivingSource, labels_dir: str | Path, levelled: bool = False) -> None:
        directory = LabelDirectory.open(Path(labels_dir).expanduser().resolve())
        if missing_names := [clip.name for clip in source.clips if not directory.is_clip_finished(clip.name)]:
            raise UserError(
                f"{directory.path} lacks {len(missing_names)} of the {len(source.clips)} clips of this split, such as "
                f"{missing_names[0]}. Run `scene4d label` with the same data options, or let it finish."
            )
        self._labelled_cameras = {clip.name: directory.select_clip(clip.name).cameras for clip in source.clips}
        for clip, clip_info in enumerate(source.clips):
            _validate_cameras(source.get_camera_names(clip), self._labelled_cameras[clip_info.name], directory.path)
        labelled_order = merge_camera_names(self._labelled_cameras.values())
        selected_order = [name for name in labelled_order if name in source.camera_names]
        super().__init__(reorder_cameras(source, selected_order), source.camera_names)
        directory = directory.select_clip(source.clips[0].name)
        self.directory = directory
        self.levelled = levelled
        self._validate_provenance(self._open_labelled_cameras(labelled_order))

        self.provides_occupancy = source.spec.grid is None and directory.grid is not None
        self.protocol["depth"] = directory.origin["depth"]
        if directory.has_semantics:
            self.protocol["semantics"] = directory.origin["semantics"]
        if self.provides_occupancy:
            classes = directory.occupancy_classes
            self.spec = dataclasses.replace(source.spec, occupancy_classes=classes, grid=directory.grid)
            self.protocol["occupancy"] = directory.origin["occupancy"]
            self.protocol["occupancy_mask"] = "voxels that LiDAR observed"
        if levelled:
            self.protocol["levelled"] = True
            if "poses" in self.protocol:
                self.protocol["poses"] = "elevation estimated from LiDAR"

    def load_in_source_order(
        self, clip: int, frames: Sequence[int], size: tuple[int, int], labels: Collection[LabelKind]
    ) -> DrivingSample:
        clip_name = self.source.clips[clip].name
        directory = dataclasses.replace(self.directory, cameras=self._labelled_cameras[clip_name])
        camera_indices = [directory.cameras.index(name) for name in self.source.get_camera_names(clip)]
        summary = directory.read_clip_summary(clip_name)
        times_us = self.source.clips[clip].times_us[list(frames)].tolist()
        labelled_times_us = {index: time_us for index, time_us in enumerate(times_us) if time_us in summary.times_us}
        source_labels = [kind for kind in labels if kind != "depth" or len(labelled_times_us) < len(times_us)]
        sample = self.source.load(clip, frames, size, source_labels)

        dense_size = (size[0] // 2, size[1] // 2)
        dense_shape = (len(times_us), len(camera_indices), *dense_size)
        if "depth" in labels:
            sample.depth = torch.zeros(dense_shape) if sample.depth is None else sample.depth
            for index, time_us in labelled_times_us.items():
                depth = torch.from_numpy(directory.read_depth(clip_name, time_us)[camera_indices])
                sample.depth[index] = resize_labels(depth, dense_size)
        if "semantics" in labels and directory.has_semantics and sample.semantics is None:
            sample.semantics = torch.full(dense_shape, IGNORE_LABEL, dtype=torch.uint8)
            for index, time_us in labelled_times_us.items():
                semantics = torch.from_numpy(directory.read_semantics(clip_name, time_us)[camera_indices])
                sample.semantics[index] = resize_labels(semantics, dense_size)
        if "occupancy" in labels and self.provides_occupancy and directory.grid:
            sample.occupancy = torch.full((len(times_us), *directory.grid.shape), IGNORE_LABEL, dtype=torch.uint8)
            for index, time_us in labelled_times_us.items():
                sample.occupancy[index] = torch.from_numpy(directory.read_occupancy(clip_name, time_us))
        if self.levelled:
            _apply_elevation_offsets(sample, summary)
        return sample

    def _open_labelled_cameras(self, camera_names: tuple[str, ...]) -> DrivingSource:
        """Return the dataset as `scene4d label` read it."""
        if len(camera_names) == len(self.camera_names):
            return self.source
        message = (
            f"{self.directory.path} has labels for the cameras {', '.join(camera_names)}, "
            f"but this split has {', '.join(self.camera_names)}."
        )
        try:
            source = self.source.rebuild_with_cameras(camera_names)
        except UserError as error:
            raise UserError(f"{message} Verifying the labels needs all of those: {error}") from error
        if source is None:
            raise UserError(message)
        return source

    def _validate_provenance(self, labelled_source: DrivingSource) -> None:
        advice = "Run `scene4d label` again, with another out=."
        unverified_count = 0
        for clip, clip_info in enumerate(labelled_source.clips):
            if clip_info.name not in self._labelled_cameras:
                continue
            subject = f"The labels of {clip_info.name} in {self.directory.path} were"
            stored = self.directory.read_clip_provenance(clip_info.name)
            if stored is not None:
                current = Provenance.create(stored.settings, compute_labelling_inputs(labelled_source, clip))
                stored.check_unchanged(current, subject, advice)
                continue
            unverified_count += 1
            labelled_times_us = self.directory.read_clip_summary(clip_info.name).times_us
            if not np.isin(clip_info.times_us, labelled_times_us).any():
                raise UserError(f"{subject} made for other frame times. {advice}")
        if unverified_count:
            logger.warning(
                "%d clips in %s were labelled by a release that stored no fingerprints, so a later change to their "
                "data or calibration cannot be detected.",
                unverified_count,
                self.directory.path,
            )


def compute_labelling_inputs(source: DrivingSource, clip: int) -> dict[str, str]:
    """Return the fingerprints of what a clip's labels depend on. The dataset's own depth maps are not among them."""
    return {kind: value for kind, value in source.compute_clip_fingerprint(clip).items() if kind != "depth"}


def _validate_cameras(camera_names: Sequence[str], labelled_names: Sequence[str], labels_path: Path) -> None:
    """Labels are stored under the exposure times of their reference camera, so a subset must include it."""
    subject = f"{labels_path} has labels for the cameras {', '.join(labelled_names)}"
    if not set(camera_names) <= set(labelled_names):
        raise UserError(f"{subject}, but this split has {', '.join(camera_names)}.")
    if labelled_names[0] not in camera_names:
        raise UserError(
            f"{subject}, at the times of {labelled_names[0]}. Add that camera to data.cameras, "
            f"or run `scene4d label` with data.cameras=[{','.join(camera_names)}]."
        )


def _apply_elevation_offsets(sample: DrivingSample, summary: ClipSummary) -> None:
    """Raise each pose along the global z axis by its offset, and move the window's world frame with the first."""
    assert sample.global_from_world is not None
    assert sample.world_from_camera is not None and sample.world_from_vehicle is not None

    def interpolate_offsets(times: Tensor) -> Tensor:
        times_us = int(sample.start_us) + 1e6 * times.double().numpy()
        return torch.tensor(np.interp(times_us, summary.scan_times_us, summary.lifts))

    up_in_world = invert_pose(sample.global_from_world)[:3, 2]
    world_offset = interpolate_offsets(sample.label_times)[0]
    for poses, times in ((sample.world_from_camera, sample.times), (sample.world_from_vehicle, sample.label_times)):
        poses[..., :3, 3] += ((interpolate_offsets(times) - world_offset)[..., None] * up_in_world).float()
    sample.global_from_world = sample.global_from_world.clone()
    sample.global_from_world[2, 3] += world_offset
