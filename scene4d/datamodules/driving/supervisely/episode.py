"""One episode: point clouds, the images that are related to each, and cuboids in the clouds' frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC
from functools import cached_property
from pathlib import Path
from typing import Annotated

import numpy as np
from jaxtyping import Float32, Float64, Int64
from PIL import Image
from pydantic import Field
from scipy.spatial.transform import Rotation

from scene4d.datamodules.driving.lidar import select_valid_points
from scene4d.datamodules.driving.rig_checks.probes import fit_ground_plane
from scene4d.datamodules.driving.supervisely import schema
from scene4d.datamodules.driving.timeline import BoxTimeline
from scene4d.geometry.cameras import Camera
from scene4d.io.files import read_json, wrap_read_errors
from scene4d.io.pcd import read_pcd_points
from scene4d.io.trajectory import parse_pose_matrix
from scene4d.utils.errors import UserError
from scene4d.utils.validation import validate_data

FRAME_MAP_FILE = "frame_pointcloud_map.json"
ANNOTATION_FILE = "annotation.json"
_FrameMap = dict[Annotated[int, Field(ge=0, lt=10**9)], str]


@dataclass(frozen=True)
class RelatedImage:
    """An image of one point cloud. Its extrinsics include the vehicle's motion between the two."""

    path: Path
    camera_from_cloud: Float64[np.ndarray, "4 4"]
    intrinsics: tuple[float, float, float, float]
    time_us: int | None


class Episode:
    """The files of the episode in `path`.

    Attributes:
        frame_numbers: [frames] the increasing keys of the frame map.
        images: For each frame, its images by camera name.
        camera_names: Of all frames. The first is the forward camera: the one whose name is the shortest with "front".
        times_us: [frames] from the images' timestamps, or None if they do not give one increasing time per frame.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        frame_map = validate_data(_FrameMap, read_json(path / FRAME_MAP_FILE), path / FRAME_MAP_FILE)
        self.frame_numbers = np.array(sorted(frame_map), np.int64)
        cloud_names = [frame_map[number] for number in sorted(frame_map)]
        self.cloud_paths = [path / "pointcloud" / name for name in cloud_names]
        self.images = [_read_related_images(path / "related_images" / name.replace(".", "_")) for name in cloud_names]
        names = sorted({name for images in self.images for name in images})
        if not names:
            raise UserError(f"{path / 'related_images'} has no <cloud>_pcd/<image> with its <image>.json.")
        forward_name = min(names, key=lambda name: len(name) if "front" in name.casefold() else np.inf)
        self.camera_names = (forward_name, *(name for name in names if name != forward_name))
        self.times_us = _get_frame_times(self.images)

    @cached_property
    def vehicle_from_cloud(self) -> Float64[np.ndarray, "4 4"]:
        """A project has no vehicle frame. This one has the forward camera's heading, and its origin on the road."""
        optical_axis = self.compute_cloud_from_camera(self.camera_names[0])[:3, 2]
        pose = np.eye(4)
        pose[:3, :3] = Rotation.from_rotvec([0, 0, -np.arctan2(optical_axis[1], optical_axis[0])]).as_matrix()
        if plane := fit_ground_plane(self.read_points(len(self.cloud_paths) // 2), np.zeros(3)):
            pose[2, 3] = -plane.offset
        return pose

    def compute_cloud_from_camera(self, camera_name: str) -> Float64[np.ndarray, "4 4"]:
        """Return a camera's mean extrinsics over the frames."""
        poses = np.linalg.inv(
            [images[camera_name].camera_from_cloud for images in self.images if camera_name in images]
        )
        mean_pose = poses.mean(0)
        mean_pose[:3, :3] = Rotation.from_matrix(poses[:, :3, :3]).mean().as_matrix()
        return mean_pose

    def read_camera(self, camera_name: str) -> Camera:
        """Return a camera's lens, at the size of its first image."""
        related_image = next(images[camera_name] for images in self.images if camera_name in images)
        with wrap_read_errors(related_image.path, "an image"), Image.open(related_image.path) as image:
            return Camera.pinhole(*related_image.intrinsics, *image.size)

    def read_points(self, frame: int) -> Float32[np.ndarray, "n 3"]:
        """Read a frame's point cloud, in its own frame."""
        return select_valid_points(read_pcd_points(self.cloud_paths[frame]))

    def read_boxes(self, box_classes: Sequence[str]) -> BoxTimeline | None:
        """Read the cuboids into the vehicle frame, with frame numbers in place of times. None if there are none."""
        path = self.path / ANNOTATION_FILE
        if not path.is_file():
            return None
        annotation = validate_data(schema.Annotation, read_json(path), path)
        objects = {item.key: (track, item.class_title) for track, item in enumerate(annotation.objects)}
        rows = []
        cuboids = []
        for frame in annotation.frames:
            for figure in (figure for figure in frame.figures if figure.geometry_type == schema.CUBOID):
                track, class_name = objects.get(figure.object_key, (-1, None))
                if class_name not in box_classes:
                    raise UserError(f"{path}: the object {figure.object_key} has no cuboid class of meta.json.")
                cuboids.append(validate_data(schema.Cuboid, figure.geometry, f"{path}, frame {frame.index}"))
                rows.append((frame.index, box_classes.index(class_name), track))
        if not cuboids:
            return None
        frame_numbers, labels, tracks = np.array(rows, np.int64).T
        cloud_from_box = np.tile(np.eye(4), (len(cuboids), 1, 1))
        cloud_from_box[:, :3, :3] = Rotation.from_rotvec(
            [(0, 0, box.rotation.z + np.pi / 2) for box in cuboids]
        ).as_matrix()
        cloud_from_box[:, :3, 3] = [(box.position.x, box.position.y, box.position.z) for box in cuboids]
        sizes = np.array([(box.dimensions.y, box.dimensions.x, box.dimensions.z) for box in cuboids])
        timeline = BoxTimeline(frame_numbers, self.vehicle_from_cloud @ cloud_from_box, sizes, labels, tracks)
        timeline.velocity[:] = np.nan  # it would be relative to the moving vehicle
        return timeline


def _read_related_images(directory: Path) -> dict[str, RelatedImage]:
    """A camera without a `deviceId` is named by its index among the directory's images."""
    images = {}
    info_paths = [path for path in sorted(directory.glob("[!.]*.json")) if not path.name.endswith(".figures.json")]
    for index, info_path in enumerate(info_paths):
        meta = validate_data(schema.ImageInfo, read_json(info_path), info_path).meta
        camera_from_cloud = parse_pose_matrix(meta.sensors_data.extrinsic_matrix, f"{info_path}: extrinsicMatrix")
        assert camera_from_cloud is not None  # the schema admits only finite numbers
        fx, _, cx, _, fy, cy, *_ = meta.sensors_data.intrinsic_matrix
        if min(fx, fy) <= 0:
            raise UserError(f"{info_path}: intrinsicMatrix must have positive focal lengths, got {fx} and {fy}.")
        time_us = None
        if meta.timestamp is not None:
            time_us = round(meta.timestamp.replace(tzinfo=meta.timestamp.tzinfo or UTC).timestamp() * 1e6)
        name = meta.device_id or f"camera{index}"
        if name in images:
            raise UserError(f"{directory} has two images with the deviceId {name}.")
        images[name] = RelatedImage(info_path.with_suffix(""), camera_from_cloud, (fx, fy, cx, cy), time_us)
    return images


def _get_frame_times(frame_images: Sequence[dict[str, RelatedImage]]) -> Int64[np.ndarray, "frames"] | None:
    """A frame without images takes part in no window, so its time is only interpolated."""
    times_by_frame = {frame: next(iter(images.values())).time_us for frame, images in enumerate(frame_images) if images}
    if None in times_by_frame.values():
        return None
    known_times_us = np.array(list(times_by_frame.values()), np.int64)
    if (np.diff(known_times_us) <= 0).any():
        return None
    return np.interp(np.arange(len(frame_images)), list(times_by_frame), known_times_us).round().astype(np.int64)
