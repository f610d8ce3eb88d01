"""A depth map as a low-resolution image of surfels (oriented surface elements)."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float32, Float64

from scene4d.freeocc.jit_options import inline_helper, kernel

_TARGET_WIDTH = 160  # pixels
_MIN_SURFEL_COUNT = 100
_MAX_BLOCK_DEPTH_RATIO = 1.08  # a block with a larger range of depths straddles a depth edge
# A golden-ratio low-discrepancy sequence in [0, 1): where the samples lie among the valid surfels.
_SAMPLE_FRACTIONS = np.sort(np.arange(600) * (5**0.5 - 1) / 2 % 1)


@kernel
def compute_inverse_depth_std(inverse_depth: float) -> float:
    """Return a depth camera's noise in 1/m: disparity quantisation, plus a term proportional to the range."""
    return 0.002 + 0.006 * inverse_depth


@dataclass
class SurfelMap:
    """Surfels in the camera frame. Normals are unit vectors that point away from the camera."""

    intrinsics: Float64[np.ndarray, "4"]  # fx, fy, cx, cy of `surfels`
    surfels: Float32[np.ndarray, "height width 4"]  # z-depth in metres and normal; zero where unknown
    samples: Float32[np.ndarray, "n 6"]  # position and normal of evenly distributed surfels
    inverse_depth: Float32[np.ndarray, "height width"]  # also where there is no normal, and inside `dynamic_mask`
    dynamic_mask: Bool[np.ndarray, "height width"] | None = None  # moving objects, which have no surfels

    @classmethod
    def from_depth(cls, depth: Float32[np.ndarray, "height width"], intrinsics: np.ndarray) -> "SurfelMap | None":
        """Build the map from z-depth in metres and its (fx, fy, cx, cy). Return None if too few surfels are valid."""
        stride = max(round(depth.shape[1] / _TARGET_WIDTH), 1)
        surfel_intrinsics = np.concatenate([intrinsics[:2], intrinsics[2:] - (stride - 1) / 2]) / stride
        surfels, samples, inverse_depth = _extract_surfels(depth, stride, surfel_intrinsics)
        return cls(surfel_intrinsics, surfels, samples, inverse_depth) if len(samples) else None

    def remove_region(self, mask: Bool[np.ndarray, "height width"]) -> "SurfelMap | None":
        """Return a copy with `mask` added to `dynamic_mask`, or None if too few surfels remain."""
        dynamic_mask = mask if self.dynamic_mask is None else mask | self.dynamic_mask
        surfels = self.surfels.copy()
        surfels[dynamic_mask] = 0
        samples = _sample_surfels(surfels, self.intrinsics)
        return replace(self, surfels=surfels, samples=samples, dynamic_mask=dynamic_mask) if len(samples) else None

    def compute_static_mask(self, rays: Float64[np.ndarray, "n 2"]) -> Bool[np.ndarray, " n"]:
        """Return whether each ray (x, y at z = 1) passes outside `dynamic_mask`."""
        if self.dynamic_mask is None:
            return np.ones(len(rays), bool)
        return ~self.dynamic_mask[self.find_pixels(rays)]

    def find_pixels(self, rays: Float64[np.ndarray, "n 2"]) -> tuple[np.ndarray, np.ndarray]:
        """Return the row and the column of the nearest surfel to each ray."""
        height, width = self.inverse_depth.shape
        pixels = np.rint(rays * self.intrinsics[:2] + self.intrinsics[2:]).clip(0, [width - 1, height - 1]).astype(int)
        return pixels[:, 1], pixels[:, 0]


@kernel
def _extract_surfels(depth: np.ndarray, stride: int, intrinsics: np.ndarray) -> tuple[np.ndarray, ...]:
    inverse_depth = _downsample_inverse_depth(depth, stride)
    surfels = _estimate_normals(inverse_depth, intrinsics)
    return surfels, _sample_surfels(surfels, intrinsics), inverse_depth


@kernel
def _sample_surfels(surfels: np.ndarray, intrinsics: np.ndarray) -> np.ndarray:
    """Return [n, 6] positions and normals; n is 0 if fewer than `_MIN_SURFEL_COUNT` surfels are valid."""
    flat_surfels = surfels.reshape(-1, 4)
    valid_indices = np.empty(len(flat_surfels), np.int64)
    samples = np.empty((len(_SAMPLE_FRACTIONS), 6), np.float32)
    valid_count = 0
    for index in range(len(flat_surfels)):
        valid_indices[valid_count] = index
        valid_count += flat_surfels[index, 0] != 0
    if valid_count < _MIN_SURFEL_COUNT:
        return samples[:0]
    sample_count = 0
    previous_index = -1
    for fraction in _SAMPLE_FRACTIONS:
        index = valid_indices[int(fraction * valid_count)]
        if index != previous_index:
            row, column = divmod(index, surfels.shape[1])
            samples[sample_count, 0] = (column - intrinsics[2]) / intrinsics[0] * flat_surfels[index, 0]
            samples[sample_count, 1] = (row - intrinsics[3]) / intrinsics[1] * flat_surfels[index, 0]
            for channel in range(4):
                samples[sample_count, 2 + channel] = flat_surfels[index, channel]
            sample_count += 1
            previous_index = index
    return samples[:sample_count]


@inline_helper
def _downsample_inverse_depth(depth: np.ndarray, stride: int) -> np.ndarray:
    """Return the inverse of each block's mean depth; zero where the block is mostly invalid or straddles an edge."""
    inverse_depth = np.zeros((depth.shape[0] // stride, depth.shape[1] // stride), np.float32)
    for row in range(inverse_depth.shape[0]):
        for column in range(inverse_depth.shape[1]):
            valid_count = 0
            depth_sum = 0.0
            min_depth = 1e9
            max_depth = 0.0
            for y in range(row * stride, (row + 1) * stride):
                for x in range(column * stride, (column + 1) * stride):
                    value = depth[np.uint64(y), np.uint64(x)]
                    valid_count += value > 0
                    depth_sum += value
                    min_depth = min(min_depth, value if value > 0 else min_depth)
                    max_depth = max(max_depth, value)
            if 2 * valid_count >= stride * stride and max_depth < _MAX_BLOCK_DEPTH_RATIO * min_depth:
                inverse_depth[row, column] = valid_count / depth_sum
    return inverse_depth


@inline_helper
def _estimate_normals(inverse_depth: np.ndarray, intrinsics: np.ndarray) -> np.ndarray:
    """Return [height, width, 4] surfels. On a plane inverse depth is linear in (u, v): its gradient is the normal."""
    fx, fy, cx, cy = intrinsics
    surfels = np.zeros((inverse_depth.shape[0], inverse_depth.shape[1], 4), np.float32)
    for y in range(2, inverse_depth.shape[0] - 2):
        for x in range(2, inverse_depth.shape[1] - 2):
            centre = inverse_depth[y, x]
            left = inverse_depth[y, x - 2]
            right = inverse_depth[y, x + 2]
            up = inverse_depth[y - 2, x]
            down = inverse_depth[y + 2, x]
            curvature = max(abs(left + right - 2 * centre), abs(up + down - 2 * centre))
            if min(centre, left, right, up, down) > 0 and curvature < 3 * compute_inverse_depth_std(centre):
                gradient_u = (right - left) / 4
                gradient_v = (down - up) / 4
                nx = gradient_u * fx
                ny = gradient_v * fy
                nz = centre - gradient_u * (x - cx) - gradient_v * (y - cy)
                inverse_norm = 1 / np.sqrt(nx * nx + ny * ny + nz * nz)
                surfels[y, x, 0] = 1 / centre
                surfels[y, x, 1] = nx * inverse_norm
                surfels[y, x, 2] = ny * inverse_norm
                surfels[y, x, 3] = nz * inverse_norm
    return surfels
