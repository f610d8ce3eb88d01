"""Selection of the pixels to track: one Harris-Noble corner or edge point per grid cell."""

import numpy as np

from scene4d.freeocc.jit_options import inline_helper
from scene4d.freeocc.slam.patch_matching import PATCH_SIZE
from scene4d.utils.jit import jit

_CELL_COUNT = 400
_MARGIN = PATCH_SIZE // 2 + 2  # pixels
_MIN_SCORE = 0.15


@jit(nogil=True, error_model="numpy")
def detect_corners(image: np.ndarray, scale: float) -> np.ndarray:
    """Return [N, 2] (x, y) of the best corner, or else edge, in each cell of a uint8 grey image, times `scale`."""
    height = max(image.shape[0] - 2 * _MARGIN, 0)
    width = max(image.shape[1] - 2 * _MARGIN, 0)
    cell_size = max(int(np.rint(np.sqrt(height * width / _CELL_COUNT))), 4)
    row_count = height // cell_size
    column_count = width // cell_size
    scores = _compute_corner_scores(image)
    pixels = np.empty((row_count * column_count, 2))
    corner_count = 0
    for cell in range(row_count * column_count):
        top = _MARGIN + height % cell_size // 2 + cell // column_count * cell_size
        left = _MARGIN + width % cell_size // 2 + cell % column_count * cell_size
        best_score = np.float32(_MIN_SCORE)
        for y in range(top, top + cell_size):
            for x in range(left, left + cell_size):
                if scores[y, x] > best_score:
                    best_score = scores[y, x]
                    pixels[corner_count, 0] = x * scale
                    pixels[corner_count, 1] = y * scale
        corner_count += 1 if best_score > np.float32(_MIN_SCORE) else 0
    return pixels[:corner_count]


@inline_helper
def _compute_corner_scores(image: np.ndarray) -> np.ndarray:
    """Return det(M) / trace(M) + 0.02 trace(M), where M is the blurred structure tensor of the Sobel gradients.

    The trace term gives edges a score. The image is filtered as one flat array, which corrupts only the margin.
    """
    f32 = np.float32
    width = image.shape[1]
    above = image.ravel()
    middle = above[width:]
    below = above[2 * width :]
    tensor = np.zeros((3, image.size), f32)
    scores = np.empty(image.size, f32)
    centre = tensor[:, width + 1 :]
    for i in range(len(below) - 2):
        diagonal = f32(below[i + 2]) - f32(above[i])
        antidiagonal = f32(above[i + 2]) - f32(below[i])
        du = (diagonal + antidiagonal + f32(2) * (f32(middle[i + 2]) - f32(middle[i]))) / f32(8)
        dv = (diagonal - antidiagonal + f32(2) * (f32(below[i + 1]) - f32(above[i + 1]))) / f32(8)
        centre[0, i] = du * du
        centre[1, i] = du * dv
        centre[2, i] = dv * dv
    for component in range(3):
        _blur_binomial(tensor[component], scores, np.int64(1))
        _blur_binomial(scores, tensor[component], width)
    for i in range(image.size):
        uu = tensor[0, i]
        uv = tensor[1, i]
        vv = tensor[2, i]
        scores[i] = (uu * vv - uv * uv) / (uu + vv + f32(1e-3)) + f32(0.02) * (uu + vv)
    return scores.reshape(image.shape)


@jit
def _blur_binomial(values: np.ndarray, output: np.ndarray, stride: int) -> None:
    """Convolve with (1, 4, 6, 4, 1) / 16, with taps `stride` apart. The ends of `output` are not written."""
    f32 = np.float32
    centre = output[2 * stride :]
    tap_1 = values[stride:]
    tap_2 = values[2 * stride :]
    tap_3 = values[3 * stride :]
    tap_4 = values[4 * stride :]
    for i in range(len(tap_4)):
        centre[i] = (values[i] + tap_4[i] + f32(4) * (tap_1[i] + tap_3[i]) + f32(6) * tap_2[i]) / f32(16)
