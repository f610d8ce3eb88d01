"""Resampling of colour and depth into one pinhole camera: undistortion, stereo rectification and registration."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np
from jaxtyping import Float32, Float64, UInt8

from scene4d.datamodules.indoor.intrinsics import get_matrix_intrinsics, make_pinhole_camera
from scene4d.datamodules.indoor.manifest import Calibration, DepthCamera
from scene4d.geometry.cameras import Camera
from scene4d.utils.errors import UserError
from scene4d.utils.jit import jit

_MAX_FISHEYE_FIELD_OF_VIEW = math.radians(100)  # of the pinhole image; a wider one mostly holds stretched borders
_MAX_IGNORED_DIFFERENCE = 0.25  # pixels, between a frame's own intrinsics and the common camera's
_MIN_BASELINE_COSINE = 0.9  # between the baseline and the left camera's x axis


class Rectifier:
    """Converts a recording's images to the pinhole camera `camera`.

    Args:
        source: The colour camera at the size of the stored images.
        camera: The output camera.
        depth_camera: None if depth is already registered to the colour images.
        camera_from_source: The [3, 3] rotation that rectifies a stereo pair.
    """

    def __init__(
        self,
        source: Calibration,
        camera: Camera,
        depth_camera: DepthCamera | None = None,
        camera_from_source: np.ndarray | None = None,
    ) -> None:
        self.camera = camera
        self._size = (camera.width, camera.height)
        self._depth_camera = depth_camera
        self._corner_rays = np.zeros((0, 0, 2))
        self._bilinear_maps = None
        source_camera = _resize_to_width(source, camera.width)
        self._source_size = (source_camera.width, source_camera.height)
        source_matrix = _get_matrix(source_camera)
        matrix = _get_matrix(camera)
        coefficients = np.array(source.intrinsics[4:] or [0.0] * 4, float)
        is_same_pinhole = np.abs(source_matrix - matrix).max() <= _MAX_IGNORED_DIFFERENCE and not coefficients.any()
        is_same_size = self._source_size == self._size
        if source.is_fisheye or camera_from_source is not None or not (is_same_pinhole and is_same_size):
            make_maps = cv2.fisheye.initUndistortRectifyMap if source.is_fisheye else cv2.initUndistortRectifyMap
            rotation = np.eye(3) if camera_from_source is None else camera_from_source
            maps = make_maps(source_matrix, coefficients, rotation, matrix, self._size, cv2.CV_32FC1)
            self._bilinear_maps = cv2.convertMaps(*maps, cv2.CV_16SC2)
            self._nearest_map = cv2.convertMaps(*maps, cv2.CV_16SC2, nninterpolation=True)[0]

    @classmethod
    def from_calibration(cls, source: Calibration, width: int, depth_camera: DepthCamera | None = None) -> Self:
        """Return the rectifier into a camera that is `width` pixels wide and has no empty border."""
        return cls(source, _choose_camera(source, width), depth_camera)

    def rectify_colour(self, image: UInt8[np.ndarray, "_ _ 3"]) -> UInt8[np.ndarray, "height width 3"]:
        if image.shape[1::-1] != self._source_size:
            image = cv2.resize(image, self._source_size, interpolation=cv2.INTER_AREA)
        if self._bilinear_maps is not None:
            image = cv2.remap(image, *self._bilinear_maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return image

    def rectify_depth(self, depth: Float32[np.ndarray, "_ _"]) -> Float32[np.ndarray, "height width"]:
        """Resample depth in metres without interpolation, which would create surfaces across occlusion edges."""
        if self._depth_camera:
            corner_rays = self._corner_rays
            if corner_rays.shape[:2] != (depth.shape[0] + 1, depth.shape[1] + 1):
                corner_rays = _compute_corner_rays(self._depth_camera.intrinsics, depth.shape)
                self._corner_rays = corner_rays
            projection = _get_matrix(self.camera) @ self._depth_camera.colour_from_depth[:3]
            return _register_depth(depth, corner_rays, projection, *self._size)
        if depth.shape[1::-1] != self._source_size:
            depth = cv2.resize(depth, self._source_size, interpolation=cv2.INTER_NEAREST_EXACT)
        if self._bilinear_maps is not None:
            depth = cv2.remap(depth, self._nearest_map, None, cv2.INTER_NEAREST)
        return depth


class StereoRectification(NamedTuple):
    left: Rectifier
    right: Rectifier
    baseline: float  # metres
    source_from_camera: Float64[np.ndarray, "4 4"]  # from the rectified left camera to the calibrated one


def rectify_stereo_pair(
    left: Calibration, right: Calibration, left_from_right: np.ndarray, width: int
) -> StereoRectification:
    """Return rectifiers into one camera, in which a point has the same row in both images (Bouguet's algorithm)."""
    offset = left_from_right[:3, 3]
    baseline = float(np.linalg.norm(offset))
    if not offset[0] > _MIN_BASELINE_COSINE * baseline or left_from_right[2, 2] < _MIN_BASELINE_COSINE:
        raise UserError(
            "The second camera of a stereo pair must be to the right of the first and look the same way, but it is "
            f"at {offset.round(3).tolist()} m (right, down, forward), with its axis along "
            f"{left_from_right[:3, 2].round(2).tolist()}."
        )
    camera = _choose_camera(left, width)
    source_from_camera = np.eye(4)
    if left == right and offset[0] == baseline and np.array_equal(left_from_right[:3, :3], np.eye(3)):
        return StereoRectification(Rectifier(left, camera), Rectifier(right, camera), baseline, source_from_camera)
    size = (camera.width, camera.height)
    right_from_left = np.linalg.inv(left_from_right)
    pinholes = (_get_matrix(camera), np.zeros(4), _get_matrix(_choose_camera(right, width)), np.zeros(4))
    left_rotation, right_rotation, projection, *_ = cv2.stereoRectify(
        *pinholes, size, right_from_left[:3, :3].copy(), right_from_left[:3, 3:].copy(), alpha=0
    )
    camera = make_pinhole_camera(Calibration(get_matrix_intrinsics(projection), size))
    source_from_camera[:3, :3] = left_rotation.T
    left_rectifier = Rectifier(left, camera, camera_from_source=left_rotation)
    right_rectifier = Rectifier(right, camera, camera_from_source=right_rotation)
    return StereoRectification(left_rectifier, right_rectifier, baseline, source_from_camera)


def _resize_to_width(source: Calibration, width: int) -> Camera:
    camera = make_pinhole_camera(source)
    return camera.resize(width, max(round(camera.height * width / camera.width), 1))


def _choose_camera(source: Calibration, width: int) -> Camera:
    camera = _resize_to_width(source, width)
    size = (camera.width, camera.height)
    matrix = _get_matrix(camera)
    if source.is_fisheye:  # with the same focal length, tan(angle) reaches the border sooner than the angle does
        min_focal_length = max(size) / 2 / math.tan(_MAX_FISHEYE_FIELD_OF_VIEW / 2)
        matrix[:2, :2] *= max(min_focal_length / matrix[0, 0], 1)
    elif any(source.intrinsics[4:]):
        matrix = cv2.getOptimalNewCameraMatrix(matrix, np.array(source.intrinsics[4:], float), size, 0)[0]
        if not (np.abs(matrix).max() < 1e3 * max(size) and min(matrix[0, 0], matrix[1, 1]) > 1):
            raise UserError(f"The distortion coefficients {list(source.intrinsics[4:])} do not describe a lens.")
    return make_pinhole_camera(Calibration(get_matrix_intrinsics(matrix), size))


def _get_matrix(camera: Camera) -> np.ndarray:
    return camera.compute_matrix().double().numpy()


def _compute_corner_rays(intrinsics: Sequence[float], shape: tuple[int, ...]) -> Float64[np.ndarray, "rows columns 2"]:
    """Return the undistorted ray (x, y) through each corner of each pixel of an image of `shape`."""
    corner_shape = (shape[0] + 1, shape[1] + 1)
    pixels = np.indices(corner_shape)[::-1].transpose(1, 2, 0).reshape(-1, 1, 2) - 0.5
    fx, fy, cx, cy, *distortion = intrinsics
    matrix = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], float)
    return cv2.undistortPoints(pixels, matrix, np.array(distortion or [0.0] * 4, float)).reshape(*corner_shape, 2)


@jit(nogil=True)
def _register_depth(
    depth: np.ndarray, corner_rays: np.ndarray, projection: np.ndarray, width: int, height: int
) -> np.ndarray:
    """Rasterise the footprint of each depth pixel into the colour camera, with a z-buffer."""
    registered = np.zeros((height, width), np.float32)
    u = np.empty(2)  # of the footprint's two opposite corners
    v = np.empty(2)
    z = np.empty(2)
    p = projection
    for row in range(depth.shape[0]):
        for column in range(depth.shape[1]):
            d = depth[row, column]
            if d <= 0:
                continue
            for corner in range(2):
                x = corner_rays[row + corner, column + corner, 0] * d
                y = corner_rays[row + corner, column + corner, 1] * d
                z[corner] = max(p[2, 0] * x + p[2, 1] * y + p[2, 2] * d + p[2, 3], 1e-6)
                u[corner] = (p[0, 0] * x + p[0, 1] * y + p[0, 2] * d + p[0, 3]) / z[corner]
                v[corner] = (p[1, 0] * x + p[1, 1] * y + p[1, 2] * d + p[1, 3]) / z[corner]
            if min(z[0], z[1]) < 0.01:
                continue
            # A margin of a quarter pixel closes the cracks between footprints on a slanted surface.
            left = math.ceil(min(u[0], u[1]) - 0.25)
            right = math.floor(max(u[0], u[1]) + 0.25)
            top = math.ceil(min(v[0], v[1]) - 0.25)
            bottom = math.floor(max(v[0], v[1]) + 0.25)
            mean_depth = (z[0] + z[1]) / 2
            for i in range(max(top, 0), min(bottom + 1, height)):
                for j in range(max(left, 0), min(right + 1, width)):
                    if not 0 < registered[i, j] < mean_depth:
                        registered[i, j] = mean_depth
    return registered
