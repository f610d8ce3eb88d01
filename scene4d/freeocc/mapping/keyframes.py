"""What a map stores of a keyframe: its pose, depth, image and segments."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import cv2
import numpy as np
from jaxtyping import Bool, Float32, Float64, Int16, Int32, Int64, UInt8, UInt16

from scene4d.freeocc.mapping.bounding_boxes import Box, compute_aabb
from scene4d.freeocc.mapping.depth_maps import quantise_depth, resample_depth, unproject_quantised_depth
from scene4d.freeocc.mapping.visibility import Intrinsics, find_visible_points
from scene4d.geometry.cameras import Camera
from scene4d.io.indoor import Frame
from scene4d.utils.errors import UserError

SAMPLE_STRIDE = 4  # pixels between the samples that represent a depth map
_MAX_IMAGE_SIDE = 640
_JPEG_QUALITY = 90


@dataclass(eq=False)
class MapKeyframe:
    """A posed depth map with its image. Its arrays are replaced, never modified, so copies of it can share them."""

    index: int  # of the frame in its recording
    time: float
    world_from_camera: Float64[np.ndarray, "4 4"]
    camera: Camera  # a pinhole of the size of `depth_uint16`
    depth_uint16: UInt16[np.ndarray, "height width"]  # z-depth in multiples of `depth_scale`; 0 is missing
    depth_scale: float
    jpeg: UInt8[np.ndarray, " bytes"]
    segments: Int16[np.ndarray, "height width"] | None = None  # embedding index minus `embedding_offset`, or -1
    embedding_offset: int = 0
    is_partial: bool = False  # True if the depth holds only what changed in a view that the map already had
    rotation_error: float = 0.0  # radians by which clock skew and a rolling shutter may have turned the depth
    # Valid until the session finishes:
    observation_time: int = 0  # the map's `observation_count` at this frame
    measured_depth: UInt16[np.ndarray, "height width"] | None = None  # `depth_uint16` before any object was erased
    foreground_mask: Bool[np.ndarray, "rows columns"] | None = None  # the cache of `find_foreground_points`

    @classmethod
    def from_frame(cls, frame: Frame, max_pixel_count: int, max_depth: float, with_image: bool = True) -> Self:
        """Keep about `max_pixel_count` depths up to `max_depth` metres. `jpeg` stays empty unless `with_image`."""
        if frame.depth is None or frame.world_from_camera is None or not np.isfinite(frame.world_from_camera).all():
            raise UserError(f"Keyframe {frame.index} needs depth and a finite world_from_camera.")
        if frame.camera.lens == "ftheta" or any(frame.camera.distortion.tolist()):
            raise UserError(
                f"Frame {frame.index} has lens={frame.camera.lens!r} and distortion={frame.camera.distortion.tolist()}."
                " The mapper needs undistorted pinhole images, as open_recording returns them."
            )
        scale = min((max_pixel_count / frame.depth.size) ** 0.5, 1)
        height, width = (max(round(side * scale), 1) for side in frame.depth.shape)
        depth = np.ascontiguousarray(frame.depth, np.float32)
        depth_uint16, depth_scale = quantise_depth(depth, np.float32(max_depth), height, width)
        intrinsics = tuple(frame.camera.intrinsics.tolist())
        camera = _resize_pinhole(intrinsics, frame.camera.width, frame.camera.height, width, height)
        world_from_camera = np.array(frame.world_from_camera, np.float64)
        jpeg = encode_jpeg(frame.image) if with_image else np.zeros(0, np.uint8)
        return cls(frame.index, frame.time, world_from_camera, camera, depth_uint16, depth_scale, jpeg)

    @property
    def depth(self) -> Float32[np.ndarray, "height width"]:
        """The z-depth in metres; 0 is missing."""
        return self.depth_uint16 * np.float32(self.depth_scale)

    @property
    def embedding_count(self) -> int:
        """The number of embeddings from `embedding_offset` on that belong to this keyframe."""
        return 0 if self.segments is None else int(self.segments.max()) + 1

    @cached_property
    def intrinsics(self) -> Intrinsics:
        """(fx, fy, cx, cy) of the depth map."""
        fx, fy, cx, cy = self.camera.intrinsics.tolist()
        return fx, fy, cx, cy

    @cached_property
    def frustum_corners(self) -> Float64[np.ndarray, "5 3"]:
        """The apex and the far corners of the camera-frame pyramid that contains every depth point."""
        fx, fy, cx, cy = self.intrinsics
        columns = (-0.5, self.camera.width - 0.5)
        rows = (-0.5, self.camera.height - 0.5)
        rays = [[(column - cx) / fx, (row - cy) / fy, 1] for column in columns for row in rows]
        return np.array([[0, 0, 0], *rays]) * self.depth_scale * int(self.depth_uint16.max())

    def compute_frustum_box(self) -> Box:
        """Return the world-frame box of `frustum_corners`."""
        return compute_aabb(self.frustum_corners, self.world_from_camera)

    def decode_image(self, camera: Camera | None = None) -> UInt8[np.ndarray, "rows columns 3"]:
        """Return the RGB image, at the stored size or that of `camera`."""
        image = cv2.imdecode(self.jpeg, cv2.IMREAD_COLOR)
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB, image)
        return cv2.resize(image, (camera.width, camera.height), interpolation=cv2.INTER_AREA) if camera else image

    def unproject(self, stride: int = 1) -> tuple[Float32[np.ndarray, "n 3"], Int64[np.ndarray, " n"]]:
        """Return the camera-frame points of `depth[::stride, ::stride]`, and their row-major indices in that array."""
        return unproject_quantised_depth(self.depth_uint16, np.float32(self.depth_scale), self.intrinsics, stride)

    def sample_points(self) -> Float32[np.ndarray, "n 3"]:
        """Return the camera-frame points of every `SAMPLE_STRIDE`-th row and column."""
        return self.unproject(SAMPLE_STRIDE)[0]

    def to_frame(self) -> Frame:
        """Return a frame at the size of the stored image."""
        image = self.decode_image()
        height, width = image.shape[:2]
        depth = resample_depth(self.depth, height, width, 0, height, 0, width)
        return Frame(self.index, self.time, image, self.camera.resize(width, height), depth, self.world_from_camera)

    def find_visible_pixels(
        self, points: Float32[np.ndarray, "n 3"], world_from_points: Float64[np.ndarray, "4 4"]
    ) -> tuple[Float32[np.ndarray, " n"], Int32[np.ndarray, " n"]]:
        """Return each point's z-depth in this camera, and the row-major index of the pixel that measured it or -1."""
        camera_from_points = np.linalg.solve(self.world_from_camera, world_from_points)
        _, pixel_indices, point_depths = find_visible_points(
            points, camera_from_points, self.intrinsics, self.depth_uint16, self.depth_scale
        )
        return point_depths, pixel_indices


def encode_jpeg(image: UInt8[np.ndarray, "height width 3"]) -> UInt8[np.ndarray, " bytes"]:
    """Encode an RGB image, downscaled to at most `_MAX_IMAGE_SIDE` pixels a side."""
    scale = _MAX_IMAGE_SIDE / max(image.shape[:2])
    if scale < 1:
        image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    bgr_image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr_image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].ravel()


@lru_cache(8)
def _resize_pinhole(intrinsics: Intrinsics, width: int, height: int, new_width: int, new_height: int) -> Camera:
    """Cached, because each torch call releases the GIL and then has to wait for it."""
    return Camera.pinhole(*intrinsics, width, height).resize(new_width, new_height)
