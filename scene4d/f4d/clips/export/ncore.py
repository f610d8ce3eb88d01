"""NVIDIA's NCore V4 format, which NuRec reads: poses, images, depth, fused points and tracks in one archive."""

import io
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float32, Float64, UInt64
from numpy.polynomial import polynomial
from PIL import Image
from torch import Tensor

from scene4d.f4d.clips.clip import PredictedClip
from scene4d.f4d.clips.export.files import escape_file_name, read_foreground_depth
from scene4d.f4d.clips.fusion import PointCloud
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3_torch import interpolate_poses, invert_pose
from scene4d.io.driving import DrivingSample
from scene4d.utils.errors import import_extra

_FTHETA_SAMPLE_COUNT = 200


def import_ncore() -> tuple[ModuleType, ModuleType]:
    """Return the modules `ncore.data` and `ncore.data.v4`, or raise `UserError` with the install command."""
    return import_extra("ncore.data", "ncore"), import_extra("ncore.data.v4", "ncore")


def write_ncore(
    clip: PredictedClip,
    directory: Path,
    samples: Iterable[DrivingSample],
    points: PointCloud,
    readout: Float32[Tensor, "c 2"],
) -> None:
    """Write the archive into `directory`. `samples` holds one timestamp each, in the order of the clip.

    `readout` is each camera's rolling shutter: seconds from its image's left edge to the right, and from top to bottom.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        archive = _ArchiveWriter(clip, temporary_directory, readout)
        archive.write_poses()
        archive.write_cameras(samples)
        archive.write_tracks()
        archive.write_points(points)
        for store in archive.sequence_writer.finalize():
            Path(store).replace(directory / store.name)


def make_camera_parameters(camera: Camera, readout: Sequence[float] = (0, 0)) -> Any:
    """Return NCore's model of one unbatched camera. Its shutter rolls along the axis with the longer `readout`."""
    data, _ = import_ncore()
    horizontal_s, vertical_s = readout
    shutter_type = data.ShutterType.GLOBAL
    if abs(horizontal_s) > abs(vertical_s):
        shutter_type = data.ShutterType["ROLLING_LEFT_TO_RIGHT" if horizontal_s > 0 else "ROLLING_RIGHT_TO_LEFT"]
    elif vertical_s:
        shutter_type = data.ShutterType["ROLLING_TOP_TO_BOTTOM" if vertical_s > 0 else "ROLLING_BOTTOM_TO_TOP"]
    focal_length = camera.intrinsics[:2].numpy()
    principal_point = camera.intrinsics[2:].numpy()
    resolution = np.array([camera.width, camera.height], np.uint64)
    if camera.lens != "ftheta":
        k1, k2, p1, p2, k3 = camera.distortion.tolist() if camera.lens == "radtan" else [0] * 5
        return data.OpenCVPinholeCameraModelParameters(
            resolution=resolution,
            shutter_type=shutter_type,
            principal_point=principal_point + 0.5,  # NCore's pinhole counts from the pixel's corner, unlike its f-theta
            focal_length=focal_length,
            radial_coeffs=np.array([k1, k2, k3, 0, 0, 0], np.float32),
            tangential_coeffs=np.array([p1, p2], np.float32),
            thin_prism_coeffs=np.zeros(4, np.float32),
        )
    # NCore's polynomials have degree 5 and ours degree 6, so both directions are fitted out to the farthest corner.
    corners = torch.tensor([[0, 0], [camera.width, 0], [0, camera.height], [camera.width, camera.height]]) - 0.5
    max_angle = float(camera.unproject(corners)[:, :2].norm(dim=-1).max().atan())
    angles = np.linspace(0, max_angle, _FTHETA_SAMPLE_COUNT)
    radii = polynomial.polyval(angles, [0, 1, *camera.distortion.tolist()])  # in focal lengths
    radius_from_angle = polynomial.polyfit(angles, radii, range(1, 6))
    angle_from_radius = polynomial.polyfit(radii, angles, range(1, 6))
    return data.FThetaCameraModelParameters(
        resolution=resolution,
        shutter_type=shutter_type,
        principal_point=principal_point,
        reference_poly=data.FThetaCameraModelParameters.PolynomialType.ANGLE_TO_PIXELDIST,
        angle_to_pixeldist_poly=(radius_from_angle * focal_length[1]).astype(np.float32),
        pixeldist_to_angle_poly=(angle_from_radius / float(focal_length[1]) ** np.arange(6)).astype(np.float32),
        max_angle=max_angle,
        linear_cde=np.array([focal_length[0] / focal_length[1], 0, 0], np.float32),
    )


class _ArchiveWriter:
    """Writes the components of one clip on a common clock."""

    def __init__(self, clip: PredictedClip, directory: str, readout: Float32[Tensor, "c 2"]) -> None:
        self.data, self.v4 = import_ncore()
        from ncore.impl.common.transformations import HalfClosedInterval
        from upath import UPath

        self.clip = clip
        self.readout = readout
        # A frame's time is that of the image's centre, and NCore stores those of its first and last line.
        half_readout = readout.abs().amax(-1, keepdim=True).double() / 2
        self.frame_intervals = clip.timeline.times[..., None] + half_readout * torch.tensor([-1, 1])
        times = torch.cat([self.frame_intervals.flatten(), clip.timeline.label_times])
        # The range is never empty, because a trajectory needs two poses even for a single timestamp.
        self.time_range = torch.stack([times.min(), times.max() + 1e-3])
        self.start_us = max(clip.start_us, -round(float(times.min()) * 1e6))  # NCore's clock is unsigned
        interval = HalfClosedInterval.from_start_end(*self._convert_times(self.time_range).tolist())
        metadata = {"producer": "scene4d", "clock_offset_us": self.start_us - clip.start_us}
        self.sequence_writer = self.v4.SequenceComponentGroupsWriter(
            UPath(directory), escape_file_name(clip.name), clip.name, interval, metadata
        )

    def write_poses(self) -> None:
        """NCore has one moving rig with fixed cameras. Here the rig is rigidly attached to the reference camera."""
        timeline = self.clip.timeline
        times = timeline.times[:, 0]
        world_from_start = interpolate_poses(timeline.world_from_vehicle, timeline.label_times, times[:1])[0]
        world_from_reference = timeline.world_from_camera[:, 0]
        world_from_rig = world_from_reference @ invert_pose(world_from_reference[0]) @ world_from_start

        pose_times = torch.cat([self.time_range, times])
        timestamps_us, unique_indices = np.unique(self._convert_times(pose_times), return_index=True)
        poses = interpolate_poses(world_from_rig, times, pose_times[unique_indices])
        writer = self._add_component(self.v4.PosesComponent)
        writer.store_dynamic_pose("rig", "world", poses.numpy(), timestamps_us)

        rig_from_world = invert_pose(interpolate_poses(world_from_rig, times, timeline.times[0]))
        rig_from_cameras = rig_from_world @ timeline.world_from_camera[0]
        for name, rig_from_camera in zip(self.clip.camera_names, rig_from_cameras, strict=True):
            writer.store_static_pose(name, "rig", rig_from_camera.float().numpy())

    def write_cameras(self, samples: Iterable[DrivingSample]) -> None:
        """Write each camera's images, depth and intrinsics."""
        data = self.data
        intrinsics_writer = self._add_component(self.v4.IntrinsicsComponent)
        mask_writer = self._add_component(self.v4.MasksComponent)
        image_writers = []
        depth_writers = []
        for name in self.clip.camera_names:
            mask_writer.store_camera_masks(name, {})
            image_writers.append(self._add_component(self.v4.CameraSensorComponent, name))
            schema = data.LabelSchema(np.dtype("float32"), encoding=data.LabelEncoding.RAW)
            descriptor = data.CameraLabelDescriptor(name, data.LabelType.DEPTH_Z_M, schema, data.LabelSource.AUTOLABEL)
            depth_writers.append(
                self._add_component(
                    self.v4.CameraLabelsComponent, descriptor.default_instance_name, descriptor=descriptor
                )
            )

        for index, sample in enumerate(samples):
            depth = read_foreground_depth(self.clip, index)[None]
            depth = F.interpolate(depth, sample.images.shape[-2:], mode="nearest-exact")[0]
            for camera_index, timestamp_us in enumerate(self._convert_times(self.clip.timeline.times[index])):
                jpeg = io.BytesIO()
                Image.fromarray(sample.images[0, camera_index].movedim(0, -1).numpy()).save(jpeg, "JPEG", quality=95)
                exposure_us = self._convert_times(self.frame_intervals[index, camera_index])
                image_writers[camera_index].store_frame(jpeg.getvalue(), "jpeg", exposure_us, {}, {})
                depth_writers[camera_index].store_label(depth[camera_index].numpy(), int(timestamp_us))
                if index == 0:
                    parameters = make_camera_parameters(
                        sample.camera[camera_index], self.readout[camera_index].tolist()
                    )
                    intrinsics_writer.store_camera_intrinsics(self.clip.camera_names[camera_index], parameters)

    def write_tracks(self) -> None:
        """Write the tracked boxes as cuboids in the world frame."""
        data = self.data
        timestamps_us = self._convert_times(self.clip.timeline.label_times).tolist()
        observations = []
        for timestamp_us, boxes in zip(timestamps_us, self.clip.tracks, strict=True):
            columns = (field.tolist() for field in (boxes.track, boxes.label, boxes.centre, boxes.size, boxes.yaw))
            for track_id, label, centre, size, yaw in zip(*columns, strict=True):
                class_name = self.clip.spec.box_classes[label]
                box = data.BBox3(tuple(centre), tuple(size), (0.0, 0.0, yaw))
                observation = data.CuboidTrackObservation(
                    str(track_id), class_name, timestamp_us, "world", timestamp_us, box, data.LabelSource.AUTOLABEL
                )
                observations.append(observation)
        self._add_component(self.v4.CuboidsComponent).store_observations(observations)

    def write_points(self, points: PointCloud) -> None:
        """Write the fused points, at the start of the clip."""
        component = self.v4.PointCloudsComponent
        invariant = self.data.PointCloud.AttributeTransformType.INVARIANT
        schemas = {"rgb": component.AttributeSchema(invariant, np.dtype("uint8"), (3,))}
        unit = self.data.PointCloud.CoordinateUnit.METERS
        writer = self._add_component(component, "fused", coordinate_unit=unit, attribute_schemas=schemas)
        timestamp_us = int(self._convert_times(self.time_range)[0])
        writer.store_pc(points.positions.numpy(), "world", timestamp_us, {"rgb": points.colours.numpy()})

    def _add_component(self, component: Any, name: str = "default", **options: Any) -> Any:
        return self.sequence_writer.register_component_writer(component.Writer, name, **options)

    def _convert_times(self, times: Float64[Tensor, "n"]) -> UInt64[np.ndarray, "n"]:
        """Convert seconds from the clip's start to microseconds on the archive's clock."""
        return ((times * 1e6).round().long() + self.start_us).numpy().astype(np.uint64)
