"""The official depth and occupancy metrics of a dataset, which need other ground truth than its samples hold."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Float64, UInt8
from torch import Tensor

from scene4d.datamodules.driving.kitti.eigen import read_eigen_depth
from scene4d.datamodules.driving.kitti.source import Kitti
from scene4d.datamodules.driving.nuscenes.occupancy import Occ3D
from scene4d.datamodules.driving.nuscenes.source import NuScenes
from scene4d.datamodules.driving.source import DrivingSource
from scene4d.geometry.cameras import Camera
from scene4d.metrics.eigen_depth import MAX_DEPTH_M, EigenDepthMetric
from scene4d.metrics.ray_iou import MAX_ORIGIN_COUNT, RayIouMetric, select_ray_origins

_EIGEN_TEST_IMAGE_COUNTS = (697, 652)  # all, and those that have an annotated map


class DenseBenchmarks:
    """Accumulates the Eigen metrics on KITTI, and RayIoU on Occ3D. On other datasets it does nothing.

    Only keyframes count. The predictions are passed as functions, which are called only if they are needed.
    """

    def __init__(self, source: DrivingSource) -> None:
        self.source = source
        self.reader = source.unwrap()
        self.depth_camera_name = min(source.camera_names)  # KITTI's left camera, unless only the right is read
        self._eigen = EigenDepthMetric()
        self._ray_iou = RayIouMetric(Occ3D.classes, Occ3D.grid)

    def add_depth(
        self, clip: int, frame: int, get_depth: Callable[[], Float[Tensor, "c h w"]], camera: Camera | None = None
    ) -> None:
        """Add a timestamp's z-depth in metres. `camera` is [c], or None if each map covers its recorded image."""
        if isinstance(self.reader, Kitti) and self.source.clips[clip].is_keyframe[frame]:
            index = self.source.camera_names.index(self.depth_camera_name)
            true_camera = self.reader.rig(clip).cameras[self.reader.camera_names.index(self.depth_camera_name)]
            truth = read_eigen_depth(self.reader, clip, frame, self.depth_camera_name)
            self._eigen.update(get_depth()[index], truth, None if camera is None else (camera[index], true_camera))

    def add_occupancy(self, clip: int, frame: int, get_labels: Callable[[], UInt8[Tensor, "x y z"]]) -> None:
        """Add a timestamp's labels, on the grid of the source."""
        reader = self.reader
        is_keyframe = self.source.clips[clip].is_keyframe
        if isinstance(reader, NuScenes) and isinstance(reader.benchmark, Occ3D) and is_keyframe[frame]:
            truth = reader.benchmark.read(reader.get_occupancy_path(clip, frame), masked=False)
            origins = select_ray_origins(*_read_keyframe_poses(reader, clip), int(is_keyframe[:frame].sum()))
            self._ray_iou.update(get_labels(), torch.from_numpy(truth), origins)

    def compute(self, gather: bool = False) -> tuple[dict[str, float], dict[str, Any]]:
        """Return the metrics and their protocol. With `gather` they are those of all ranks, and all must call it."""
        eigen = self._eigen.gathered() if gather else self._eigen
        ray_iou = self._ray_iou.gathered() if gather else self._ray_iou
        protocol = {}
        if eigen.image_count:
            is_annotated = isinstance(self.reader, Kitti) and bool(self.reader.depth_directories)
            truth = "the annotated maps" if is_annotated else "one Velodyne scan"
            protocol["eigen"] = f"{self.depth_camera_name} against {truth}, Garg's crop, up to {MAX_DEPTH_M:g} m"
            protocol["eigen_images"] = str(eigen.image_count)
            if eigen.image_count != (test_count := _EIGEN_TEST_IMAGE_COUNTS[is_annotated]):
                protocol["eigen_images"] += f", not the {test_count} of the Eigen test list"
        if ray_iou.state:
            protocol["ray_iou"] = f"rays from up to {MAX_ORIGIN_COUNT} LiDAR positions of the scene, with no mask"
        return eigen.compute() | ray_iou.compute(), protocol


@lru_cache(maxsize=1)
def _read_keyframe_poses(reader: NuScenes, clip: int) -> tuple[Float64[np.ndarray, "n 4 4"], np.ndarray]:
    """Return `global_from_vehicle` at each keyframe of a scene, and `vehicle_from_lidar`."""
    frames = np.flatnonzero(reader.clips[clip].is_keyframe).tolist()
    global_from_vehicle = np.stack([np.asarray(reader.frame(clip, frame).global_from_vehicle) for frame in frames])
    return global_from_vehicle, np.asarray(reader.rig(clip).vehicle_from_lidar)
