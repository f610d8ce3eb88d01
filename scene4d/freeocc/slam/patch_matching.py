"""Pyramidal KLT matching of a keyframe's points in another image, with an epipolar search where depth is uncertain.

A point is (x, y, 1, inverse depth) in its keyframe's camera frame. A match is (u, v, wuu, wuv, wvv): a pixel and its
2x2 information matrix, which is zero for no match. A patch on an edge has information across the edge only, so door
frames and skirting boards constrain the pose where there are no corners.
"""

import numpy as np

from scene4d.freeocc.jit_options import kernel, kernel_helper, transform_point

PATCH_SIZE = 8  # pixels a side, at every pyramid level
# A patch is a flat array whose rows include a margin, which `_PATCH_MASK` zeroes. Each sum over a patch is then one
# loop that compiles to SIMD instructions.
_ROW_STRIDE = PATCH_SIZE + 2
_PATCH_LENGTH = PATCH_SIZE * _ROW_STRIDE
_PATCH_MASK = (np.arange(_PATCH_LENGTH) % _ROW_STRIDE < PATCH_SIZE).astype(np.float32)
_PADDED_LENGTH = -(-(_ROW_STRIDE**2) // 16) * 16  # a patch with a margin on all sides, in whole SIMD registers
_GRID_Y, _GRID_X = np.divmod(np.arange(_PADDED_LENGTH, dtype=np.float32), np.float32(_ROW_STRIDE))
_INVERSE_AREA = np.float32(1 / PATCH_SIZE**2)
_MIN_CORRELATION = 0.8
_MIN_CONTRAST = 1.0  # standard deviation, in grey levels
_EFFECTIVE_PIXEL_COUNT = 6.0  # independent residuals per patch; neighbouring pixels are correlated
_MIN_PIXEL_STD = 0.4  # covers calibration error, rolling shutter and compression, which are not modelled
_MIN_SEARCH_LENGTH = 5.0  # pixels of uncertainty along the epipolar line, above which the line is searched
_MAX_SEARCH_STEPS = 96
_MAX_KLT_ITERATIONS = 8


@kernel
def match_patches(
    source_pyramid: tuple,
    target_pyramid: tuple,
    intrinsics: np.ndarray,
    target_from_source: np.ndarray,
    points: np.ndarray,
    inverse_depth_std: np.ndarray,
    coarsest_level: int,
    finest_level: int,
) -> tuple[np.ndarray, int]:
    """Find the patches around `points` in the target image, starting at their predicted positions.

    Args:
        source_pyramid: uint8 grey images of the keyframe, finest first.
        target_pyramid: The same for the target frame.
        intrinsics: (fx, fy, cx, cy) of level 0 of both pyramids.
        target_from_source: [4, 4] predicted relative pose.
        points: [N, 4] in the source camera frame.
        inverse_depth_std: [N] standard deviations, which bound the epipolar search.
        coarsest_level: The pyramid level at which alignment starts.
        finest_level: The level at which it ends. The epipolar search runs only if this is 0.

    Returns:
        matches: [N, 5] float32, in pixels of level 0.
        visible_count: The number of points that project into the target image.
    """
    fx, fy, cx, cy = intrinsics
    height, width = target_pyramid[0].shape
    pose = target_from_source
    matches = np.zeros((len(points), 5), np.float32)
    visible_count = 0
    sample_buffer = np.empty(2 * _PADDED_LENGTH, np.float32)
    word_buffer = np.empty(_PADDED_LENGTH, np.uint32)
    grey_buffer = np.zeros(_ROW_STRIDE**2, np.uint8)
    patch = np.empty(3 * _PATCH_LENGTH, np.float32)
    score_buffer = np.empty(_MAX_SEARCH_STEPS, np.float32)
    for index in range(len(points)):
        x = points[index, 0]
        y = points[index, 1]
        inverse_depth = points[index, 3]
        qx, qy, qz = transform_point(pose, x, y, 1.0, inverse_depth)
        u = fx * qx / qz + cx
        v = fy * qy / qz + cy
        if not (qz > 0.3 and PATCH_SIZE <= u < width - PATCH_SIZE and PATCH_SIZE <= v < height - PATCH_SIZE):
            continue
        # [[a, b], [c, d]] is d(target pixel) / d(source pixel) on a fronto-parallel surface. The warp is its inverse.
        a = (pose[0, 0] - pose[2, 0] * qx / qz) / qz
        b = (pose[0, 1] - pose[2, 1] * qx / qz) / qz * fx / fy
        c = (pose[1, 0] - pose[2, 0] * qy / qz) / qz * fy / fx
        d = (pose[1, 1] - pose[2, 1] * qy / qz) / qz
        determinant = a * d - b * c
        if not 0.25 < determinant < 4:
            continue
        visible_count += 1
        warp = (d / determinant, -b / determinant, -c / determinant, a / determinant)
        source_u = fx * x + cx
        source_v = fy * y + cy
        start_level = coarsest_level

        # The epipolar segment spans two standard deviations of the inverse depth on either side.
        far_x, far_y, far_z = transform_point(pose, x, y, 1.0, max(inverse_depth - 2 * inverse_depth_std[index], 0.0))
        near_x, near_y, near_z = transform_point(pose, x, y, 1.0, inverse_depth + 2 * inverse_depth_std[index])
        far_z = max(far_z, 0.2)
        near_z = max(near_z, 0.2)
        du = fx * (near_x / near_z - far_x / far_z)
        dv = fy * (near_y / near_z - far_y / far_z)
        segment_length = np.sqrt(du * du + dv * dv)
        if segment_length > _MIN_SEARCH_LENGTH * 2**coarsest_level:
            if finest_level > 0:  # a coarse pass: the pose is too inaccurate to locate the epipolar line
                continue
            level = 1 if segment_length < 2 * _MAX_SEARCH_STEPS else 2
            scale = float(1 << level)
            if not _extract_warped_patch(
                source_pyramid[level], source_u / scale, source_v / scale, warp, sample_buffer, word_buffer, patch
            ):
                continue
            u = fx * far_x / far_z + cx
            v = fy * far_y / far_z + cy
            segment = (u / scale, v / scale, du / scale, dv / scale)
            alpha = _search_epipolar_segment(target_pyramid[level], segment, grey_buffer, patch, score_buffer)
            if alpha < 0:
                continue
            u = u + alpha * du
            v = v + alpha * dv
            start_level = level

        for level in range(start_level, finest_level - 1, -1):
            scale = float(1 << level)
            if not _extract_warped_patch(
                source_pyramid[level], source_u / scale, source_v / scale, warp, sample_buffer, word_buffer, patch
            ):
                continue
            level_u, level_v, correlation, uu, uv, vv = _align_patch_klt(
                target_pyramid[level], u / scale, v / scale, grey_buffer, patch
            )
            if correlation < _MIN_CORRELATION:
                continue
            u = level_u * scale
            v = level_v * scale
            wuu, wuv, wvv = _compute_match_information(correlation, uu, uv, vv, scale)
            # Of the two finest levels, keep the more informative match: under motion blur that is the coarser one.
            if level <= finest_level + 1 and wuu + wvv > matches[index, 2] + matches[index, 4]:
                matches[index, 0] = u
                matches[index, 1] = v
                matches[index, 2] = wuu
                matches[index, 3] = wuv
                matches[index, 4] = wvv
    return matches, visible_count


@kernel_helper
def _sample_bilinear(
    image: np.ndarray, u: np.float32, v: np.float32, warp: tuple, samples: np.ndarray, words: np.ndarray
) -> None:
    """Fill `samples` from the warped square whose corner is (u, v). The caller checks that it is inside the image.

    Only the gathers cannot be vectorised, so they have their own loop, which replaces each index in `words` by its
    four neighbouring pixels.
    """
    a, b, c, d = warp
    f32 = np.float32
    i32 = np.int32
    width = np.uint64(image.shape[1])
    pixels = image.flat
    one = np.uint64(1)
    for i in range(_PADDED_LENGTH):
        x = u + b * _GRID_Y[i] + a * _GRID_X[i]
        y = v + d * _GRID_Y[i] + c * _GRID_X[i]
        words[i] = i32(y) * i32(width) + i32(x)
        samples[i] = x - f32(i32(x))
        samples[_PADDED_LENGTH + i] = y - f32(i32(y))
    for i in range(_ROW_STRIDE**2):
        top = np.uint64(words[i])
        words[i] = pixels[top] | pixels[top + one] << 8 | pixels[top + width] << 16 | pixels[top + width + one] << 24
    for i in range(_PADDED_LENGTH):
        word = words[i]
        upper = f32(i32(word & 255))
        lower = f32(i32(word >> 16 & 255))
        upper += (f32(i32(word >> 8 & 255)) - upper) * samples[i]
        lower += (f32(i32(word >> 24)) - lower) * samples[i]
        samples[i] = upper + (lower - upper) * samples[_PADDED_LENGTH + i]


@kernel_helper
def _extract_warped_patch(
    image: np.ndarray, u: float, v: float, warp: tuple, samples: np.ndarray, words: np.ndarray, patch: np.ndarray
) -> bool:
    """Fill `patch` with the zero-mean, unit-norm patch centred at (u, v), followed by its u and v gradients.

    Return False if the patch leaves the image or has too little contrast.
    """
    a = np.float32(warp[0])
    b = np.float32(warp[1])
    c = np.float32(warp[2])
    d = np.float32(warp[3])
    half_size = (_ROW_STRIDE - 1) / 2
    radius_u = half_size * (abs(a) + abs(b)) + 0.01
    radius_v = half_size * (abs(c) + abs(d)) + 0.01
    if not (radius_u <= u < image.shape[1] - 1 - radius_u and radius_v <= v < image.shape[0] - 1 - radius_v):
        return False
    corner_u = np.float32(u - half_size * (a + b))
    corner_v = np.float32(v - half_size * (c + d))
    _sample_bilinear(image, corner_u, corner_v, (a, b, c, d), samples, words)
    offset = samples[_ROW_STRIDE + 1]  # subtracted from each value, to keep the float32 sums small
    mean = mean_du = mean_dv = energy = projection_u = projection_v = np.float32(0)
    for i in range(_PATCH_LENGTH):
        value = (samples[i + _ROW_STRIDE + 1] - offset) * _PATCH_MASK[i]
        du = (samples[i + _ROW_STRIDE + 2] - samples[i + _ROW_STRIDE]) * _PATCH_MASK[i]
        dv = (samples[i + 2 * _ROW_STRIDE + 1] - samples[i + 1]) * _PATCH_MASK[i]
        mean += value * _INVERSE_AREA
        mean_du += du * _INVERSE_AREA
        mean_dv += dv * _INVERSE_AREA
        energy += value * value
        projection_u += value * du
        projection_v += value * dv
    energy -= mean * mean / _INVERSE_AREA
    if energy < (_MIN_CONTRAST * PATCH_SIZE) ** 2:
        return False
    # Project the constant and the patch itself out of the gradients, for invariance to brightness and contrast.
    projection_u = (projection_u - mean * mean_du / _INVERSE_AREA) / energy
    projection_v = (projection_v - mean * mean_dv / _INVERSE_AREA) / energy
    value_scale = np.float32(1 / np.sqrt(energy))
    gradient_scale = np.float32(0.5 / np.sqrt(energy))
    for i in range(_PATCH_LENGTH):
        value = samples[i + _ROW_STRIDE + 1] - offset - mean
        du = samples[i + _ROW_STRIDE + 2] - samples[i + _ROW_STRIDE]
        dv = samples[i + 2 * _ROW_STRIDE + 1] - samples[i + 1]
        patch[i] = value * value_scale * _PATCH_MASK[i]
        patch[_PATCH_LENGTH + i] = (du - mean_du - value * projection_u) * gradient_scale * _PATCH_MASK[i]
        patch[2 * _PATCH_LENGTH + i] = (dv - mean_dv - value * projection_v) * gradient_scale * _PATCH_MASK[i]
    return True


@kernel_helper
def _correlate_patch(image: np.ndarray, u: float, v: float, grey: np.ndarray, patch: np.ndarray) -> tuple:
    """Return the zero-mean normalised cross-correlation (ZNCC) at (u, v) with `patch` and with its two gradients."""
    x = u - (PATCH_SIZE - 1) / 2
    y = v - (PATCH_SIZE - 1) / 2
    if not (0 <= x < image.shape[1] - PATCH_SIZE and 0 <= y < image.shape[0] - PATCH_SIZE):
        return -1.0, 0.0, 0.0
    left = int(x)
    top = int(y)
    alpha_x = np.float32(x - left)
    alpha_y = np.float32(y - top)
    for row in range(PATCH_SIZE + 1):
        image_row = np.uint64(top + row)
        word = np.uint64(0)
        for column in range(PATCH_SIZE):  # copied through a 64-bit word, which compiles to one load and one store
            word |= np.uint64(image[image_row, np.uint64(left) + np.uint64(column)]) << np.uint64(8 * column)
        for column in range(PATCH_SIZE):
            grey[row * _ROW_STRIDE + column] = word >> np.uint64(8 * column)
        grey[row * _ROW_STRIDE + PATCH_SIZE] = image[image_row, np.uint64(left + PATCH_SIZE)]
    total = energy = dot_patch = dot_u = dot_v = np.float32(0)
    for i in range(_PATCH_LENGTH):
        upper = np.float32(grey[i])
        lower = np.float32(grey[i + _ROW_STRIDE])
        upper += (np.float32(grey[i + 1]) - upper) * alpha_x
        lower += (np.float32(grey[i + _ROW_STRIDE + 1]) - lower) * alpha_x
        value = (upper + (lower - upper) * alpha_y - np.float32(grey[0])) * _PATCH_MASK[i]
        total += value
        energy += value * value
        dot_patch += value * patch[i]
        dot_u += value * patch[_PATCH_LENGTH + i]
        dot_v += value * patch[2 * _PATCH_LENGTH + i]
    inverse_norm = 1 / np.sqrt(np.maximum(energy - total * total * _INVERSE_AREA, 1.0))
    return dot_patch * inverse_norm, dot_u * inverse_norm, dot_v * inverse_norm


@kernel_helper
def _align_patch_klt(image: np.ndarray, u: float, v: float, grey: np.ndarray, patch: np.ndarray) -> tuple:
    """Run inverse-compositional Lucas-Kanade from (u, v).

    Return the position, its ZNCC (-1 if not converged), and the patch's structure tensor as uu, uv, vv.
    """
    uu = uv = vv = np.float32(0)
    for i in range(_PATCH_LENGTH):
        gradient_u = patch[_PATCH_LENGTH + i]
        gradient_v = patch[2 * _PATCH_LENGTH + i]
        uu += gradient_u * gradient_u
        uv += gradient_u * gradient_v
        vv += gradient_v * gradient_v
    damping = 0.02 * (uu + vv) + 1e-4  # stops a patch on an edge from sliding along it
    determinant = (uu + damping) * (vv + damping) - uv * uv
    for _ in range(_MAX_KLT_ITERATIONS):
        correlation, dot_u, dot_v = _correlate_patch(image, u, v, grey, patch)
        du = (uv * dot_v - (vv + damping) * dot_u) / determinant
        dv = (uv * dot_u - (uu + damping) * dot_v) / determinant
        u += du
        v += dv
        if du * du + dv * dv < 0.01:
            break
    return u, v, correlation if du * du + dv * dv < 0.1 else -1.0, uu, uv, vv


@kernel_helper
def _search_epipolar_segment(
    image: np.ndarray, segment: tuple, grey: np.ndarray, patch: np.ndarray, scores: np.ndarray
) -> float:
    """Return the position in [0, 1] of the best ZNCC along `segment` = (u, v, du, dv), or -1 if it is ambiguous."""
    u, v, du, dv = segment
    step_count = min(int(np.hypot(du, dv)) + 2, _MAX_SEARCH_STEPS)
    best_step = 0
    for step in range(step_count):
        step_u = u + du * step / (step_count - 1)
        step_v = v + dv * step / (step_count - 1)
        scores[step] = _correlate_patch(image, step_u, step_v, grey, patch)[0]
        if scores[step] > scores[best_step]:
            best_step = step
    for step in range(step_count):  # ratio test against the other peaks
        if abs(step - best_step) > 3 and 1 - scores[step] < 1.5 * (1 - scores[best_step]) + 0.01:
            return -1.0
    return best_step / (step_count - 1)


@kernel_helper
def _compute_match_information(
    correlation: float, uu: float, uv: float, vv: float, scale: float
) -> tuple[float, float, float]:
    """Return (wuu, wuv, wvv) in pixels of level 0, for a match at the level whose pixels are `scale` times larger."""
    mean_eigenvalue = (uu + vv) / 2
    half_difference = np.sqrt((uu - vv) ** 2 / 4 + uv * uv) + 1e-12
    major = mean_eigenvalue + half_difference
    minor = max(mean_eigenvalue - half_difference - 0.06 * major, 0.0)  # noise alone gives an edge 6% along itself
    residual_variance = (2 * (1 - correlation) + 0.02) / _EFFECTIVE_PIXEL_COUNT * scale * scale
    min_variance = _MIN_PIXEL_STD**2 * scale
    # Along each eigenvector, 1 / information = residual_variance / eigenvalue + min_variance.
    major = major / (residual_variance + min_variance * major)
    minor = minor / (residual_variance + min_variance * minor)
    anisotropy = (major - minor) / (2 * half_difference)
    wuu = (major + minor + anisotropy * (uu - vv)) / 2
    wuv = anisotropy * uv
    wvv = (major + minor - anisotropy * (uu - vv)) / 2
    return wuu, wuv, wvv
