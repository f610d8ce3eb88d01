"""SLIC superpixels (Achanta et al., 2012), which align coarse patch features with the image's edges."""

import cv2
import numpy as np
from jaxtyping import Int64, UInt8

from scene4d.utils.jit import jit

_PIXEL_COUNT = 320 * 240  # the working resolution
_ITERATION_COUNT = 4
_COMPACTNESS = 20.0  # the 8-bit Lab distance that costs as much as one grid interval


def compute_superpixels(image: UInt8[np.ndarray, "height width 3"], count: int) -> Int64[np.ndarray, "rows columns"]:
    """Return about `count` regions of an RGB image as consecutive ids from 0, at the working resolution."""
    scale = (_PIXEL_COUNT / image[..., 0].size) ** 0.5
    height, width = (max(round(side * scale), 1) for side in image.shape[:2])
    image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    interval = max((height * width / count) ** 0.5, 1.0)
    lab = cv2.cvtColor(cv2.GaussianBlur(image, (3, 3), 0), cv2.COLOR_RGB2Lab)
    lab = np.ascontiguousarray(lab.transpose(2, 0, 1), np.float32) / np.float32(_COMPACTNESS)
    cluster_ids = _run_slic(lab, max(round(height / interval), 1), max(round(width / interval), 1), interval)
    consecutive_ids = np.cumsum(np.bincount(cluster_ids.ravel()) > 0) - 1
    return consecutive_ids[cluster_ids]


@jit(fastmath=True, nogil=True)
def _run_slic(lab: np.ndarray, row_count: int, column_count: int, interval: float) -> np.ndarray:
    """Run local k-means in (L, a, b, x, y) on a [3, H, W] image, from a regular grid of clusters."""
    f32 = np.float32
    height, width = lab.shape[1:]
    cluster_ids = np.empty((height, width), np.int32)
    min_distances = np.empty((height, width), f32)
    for y in range(height):
        for x in range(width):
            cluster_ids[y, x] = y * row_count // height * column_count + x * column_count // width
    x_coordinates = np.arange(width).astype(f32)
    spatial_weight = f32(1 / interval**2)
    for _ in range(_ITERATION_COUNT):
        sums = np.zeros((row_count * column_count, 6))  # count, y, x, L, a, b
        for y in range(height):
            for x in range(width):
                owner = np.uint32(cluster_ids[y, x])
                min_distances[y, x] = 1e30
                sums[owner, 0] += 1
                sums[owner, 1] += y
                sums[owner, 2] += x
                for channel in range(3):
                    sums[owner, 3 + channel] += lab[channel, y, x]
        for cluster in range(len(sums)):
            pixel_count = sums[cluster, 0]
            if pixel_count == 0:
                continue
            centre_y = sums[cluster, 1] / pixel_count
            centre_x = sums[cluster, 2] / pixel_count
            mean_l = f32(sums[cluster, 3] / pixel_count)
            mean_a = f32(sums[cluster, 4] / pixel_count)
            mean_b = f32(sums[cluster, 5] / pixel_count)
            left = np.uint64(max(int(centre_x - interval), 0))
            right = np.uint64(min(int(centre_x + interval) + 1, width))
            top = np.uint64(max(int(centre_y - interval), 0))
            bottom = np.uint64(min(int(centre_y + interval) + 1, height))
            for y in range(top, bottom):
                squared_dy = f32((y - centre_y) ** 2)
                for x in range(left, right):  # unsigned and branch-free, so that it is vectorised
                    dx = x_coordinates[x] - f32(centre_x)
                    dl = lab[0, y, x] - mean_l
                    da = lab[1, y, x] - mean_a
                    db = lab[2, y, x] - mean_b
                    distance = (squared_dy + dx * dx) * spatial_weight + dl * dl + da * da + db * db
                    cluster_ids[y, x] = np.int32(cluster) if distance < min_distances[y, x] else cluster_ids[y, x]
                    min_distances[y, x] = min(distance, min_distances[y, x])
    return cluster_ids
