"""Depth from a rectified stereo pair, by semi-global block matching (Hirschmueller, 2008)."""

import cv2
import numpy as np
from jaxtyping import Float32, UInt8

_BLOCK_SIZE = 5  # pixels
_MAX_DISPARITY_FRACTION = 1 / 8  # of the image width
_MIN_DISPARITY = 2.0  # pixels; below it, the depth error exceeds a tenth of the depth
_SUBPIXEL_STEPS = 16  # OpenCV's disparities are fixed-point numbers, and their count is a multiple of this too


def compute_stereo_depth(
    left_image: UInt8[np.ndarray, "height width 3"],
    right_image: UInt8[np.ndarray, "height width 3"],
    focal_length: float,
    baseline: float,
) -> Float32[np.ndarray, "height width"]:
    """Return the z-depth of the left image in metres; 0 where the match is ambiguous, occluded or too distant.

    Args:
        left_image: RGB.
        right_image: RGB, rectified with the same intrinsics.
        focal_length: fx, in pixels.
        baseline: Metres by which the right camera lies along the left camera's +x axis.
    """
    width = left_image.shape[1]
    disparity_count = _SUBPIXEL_STEPS * int(np.ceil(width * _MAX_DISPARITY_FRACTION / _SUBPIXEL_STEPS))
    matcher = cv2.StereoSGBM.create(
        numDisparities=disparity_count,
        blockSize=_BLOCK_SIZE,
        P1=8 * _BLOCK_SIZE**2,
        P2=32 * _BLOCK_SIZE**2,
        disp12MaxDiff=1,
        preFilterCap=31,
        uniquenessRatio=15,
        speckleWindowSize=100,
        speckleRange=1,
        mode=cv2.STEREO_SGBM_MODE_SGBM_3WAY,
    )
    # OpenCV gives no disparity in the first `disparity_count` columns, so both images are padded by that many.
    left_grey, right_grey = (
        cv2.copyMakeBorder(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), 0, 0, disparity_count, 0, cv2.BORDER_CONSTANT)
        for image in (left_image, right_image)
    )
    disparity = matcher.compute(left_grey, right_grey)[:, disparity_count:].astype(np.float32) / _SUBPIXEL_STEPS
    is_valid = (disparity >= _MIN_DISPARITY) & (disparity <= np.arange(width) - _BLOCK_SIZE)
    return np.divide(np.float32(focal_length * baseline), disparity, out=np.zeros_like(disparity), where=is_valid)
