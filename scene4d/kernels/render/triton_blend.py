# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Alpha blending in Triton. One warp takes a tile of 8x8 pixels; it loads 32 splats, one per lane, and broadcasts each.

A lane has one pixel in the upper half of the tile and one in the lower. They are separate vectors, because the layout
that the compiler gives a 2D tensor triples the shuffles.

Both passes run front to back, so that a long list of pairs can be processed in chunks. `carry` holds each pixel's
state from one chunk to the next.
"""

import triton
import triton.language as tl

from scene4d.kernels.render import constants
from scene4d.kernels.tile_boxes import load_float4

TILE_SIZE = tl.constexpr(8)
WARP_SIZE = tl.constexpr(32)
# Floats per splat: x, y, 1 / std(x | y), 1 / std(y), the slope of x on y, opacity, depth, the Gaussian index's bits.
RECORD_SIZE = tl.constexpr(8)
MIN_ALPHA = tl.constexpr(constants.MIN_ALPHA)
MAX_ALPHA = tl.constexpr(constants.MAX_ALPHA)
MIN_TRANSMITTANCE = tl.constexpr(constants.MIN_TRANSMITTANCE)
_SIZE_ARGUMENTS = ["chunk_index", "width", "height"]


@triton.jit
def _get_pixels(width, height, FIRST_ROW: tl.constexpr):
    """Return (x, y, flat index, mask) of the half tile that starts at `FIRST_ROW`."""
    tile = tl.program_id(0)
    tile_columns = tl.cdiv(width, TILE_SIZE)
    tile_rows = tl.cdiv(height, TILE_SIZE)
    lane = tl.arange(0, WARP_SIZE)
    x = tile % tile_columns * TILE_SIZE + lane % TILE_SIZE
    y = tile // tile_columns % tile_rows * TILE_SIZE + lane // TILE_SIZE + FIRST_ROW
    index = ((tile // tile_columns // tile_rows).to(tl.int64) * height + y) * width + x
    return x.to(tl.float32), y.to(tl.float32), index, (x < width) & (y < height)


@triton.jit
def _load_pixel_values(images, index, mask, CHANNELS: tl.constexpr):
    """Load (alpha, depth, values...) from the pointers `images` = (alphas, depths, values)."""
    pixel_values = (tl.load(images[0] + index, mask, 0.0), tl.load(images[1] + index, mask, 0.0))
    for channel in tl.static_range(CHANNELS):
        pixel_values += (tl.load(images[2] + CHANNELS * index + channel, mask, 0.0),)
    return pixel_values


@triton.jit
def _load_splat_batch(members, records, values, start, stop, CHANNELS: tl.constexpr):
    """Load one splat per lane. Return its index, its geometry, and its features (depth, values...)."""
    slot = start + tl.arange(0, WARP_SIZE)
    splat = tl.load(members + tl.minimum(slot, stop - 1))
    record = records + splat.to(tl.int64) * RECORD_SIZE
    x, y, inverse_std_x, inverse_std_y = load_float4(record)
    slope, opacity, depth, gaussian_bits = load_float4(record + 4)
    value_row = values + CHANNELS * gaussian_bits.to(tl.int32, bitcast=True).to(tl.int64)
    features = (depth,)
    for channel in tl.static_range(CHANNELS):
        features += (tl.load(value_row + channel),)
    return splat, (x, y, inverse_std_x, inverse_std_y, slope, opacity), features


@triton.jit
def _broadcast_lane(fields, lane):
    """Broadcast the `fields` of one lane to the warp, by shuffles."""
    broadcast = ()
    for index in tl.static_range(len(fields)):
        broadcast += (tl.gather(fields[index], tl.zeros((WARP_SIZE,), tl.int32) + lane, 0),)
    return broadcast


@triton.jit
def _evaluate_splat(pixels, geometry, transmittance):
    """Return one splat's whitened offset (ux, uy), alpha and weight at each pixel, and the transmittance behind it."""
    x, y, inverse_std_x, inverse_std_y, slope, opacity = geometry
    dy = pixels[1] - y
    ux = (pixels[0] - x - slope * dy) * inverse_std_x
    uy = dy * inverse_std_y
    alpha = opacity * tl.exp2(-0.72134752 * (ux * ux + uy * uy))  # exp(-|u|^2 / 2)
    alpha = tl.where(alpha >= MIN_ALPHA, tl.minimum(alpha, MAX_ALPHA), 0.0)
    next_transmittance = transmittance - transmittance * alpha
    weight = tl.where(next_transmittance > MIN_TRANSMITTANCE, alpha * transmittance, 0.0)
    return ux, uy, alpha, weight, next_transmittance


@triton.jit
def _has_active_pixel(upper_state, lower_state):
    return tl.max(tl.maximum(upper_state[0], lower_state[0])) > MIN_TRANSMITTANCE


@triton.jit
def _load_forward_state(pixels, images, carry, chunk_index, CHANNELS: tl.constexpr):
    """Return (transmittance, alpha, depth, values...), continued from the previous chunk if there is one."""
    index = pixels[2]
    mask = pixels[3]
    is_resumed = mask & (chunk_index != 0)
    state = (tl.where(mask, tl.load(carry + index, is_resumed, 1.0), 0.0),)
    return state + _load_pixel_values(images, index, is_resumed, CHANNELS)


@triton.jit
def _blend_splat(pixels, state, geometry, features):
    _, _, _, weight, next_transmittance = _evaluate_splat(pixels, geometry, state[0])
    next_state = (next_transmittance, state[1] + weight)
    for index in tl.static_range(len(features)):
        next_state += (state[index + 2] + weight * features[index],)
    return next_state


@triton.jit
def _store_forward_state(pixels, state, images, carry, CHANNELS: tl.constexpr):
    index = pixels[2]
    mask = pixels[3]
    tl.store(carry + index, state[0], mask)
    tl.store(images[0] + index, state[1], mask)
    tl.store(images[1] + index, state[2], mask)
    for channel in tl.static_range(CHANNELS):
        tl.store(images[2] + CHANNELS * index + channel, state[channel + 3], mask)


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def blend_forward_kernel(
    tile_starts, members, records, values, colours, depths, alphas,
    carry, chunk_index, width, height, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Blend one chunk of pairs into `colours`, `depths` and `alphas`."""
    upper_pixels = _get_pixels(width, height, 0)
    lower_pixels = _get_pixels(width, height, TILE_SIZE // 2)
    images = (alphas, depths, colours)
    upper_state = _load_forward_state(upper_pixels, images, carry, chunk_index, CHANNELS)
    lower_state = _load_forward_state(lower_pixels, images, carry, chunk_index, CHANNELS)
    start = tl.load(tile_starts + tl.program_id(0))
    stop = tl.load(tile_starts + tl.program_id(0) + 1)
    while (start < stop) & _has_active_pixel(upper_state, lower_state):
        _, batch_geometry, batch_features = _load_splat_batch(members, records, values, start, stop, CHANNELS)
        for lane in tl.range(tl.minimum(stop - start, WARP_SIZE), loop_unroll_factor=2):
            geometry = _broadcast_lane(batch_geometry, lane)
            features = _broadcast_lane(batch_features, lane)
            upper_state = _blend_splat(upper_pixels, upper_state, geometry, features)
            lower_state = _blend_splat(lower_pixels, lower_state, geometry, features)
        start += WARP_SIZE
    _store_forward_state(upper_pixels, upper_state, images, carry, CHANNELS)
    _store_forward_state(lower_pixels, lower_state, images, carry, CHANNELS)


@triton.jit
def _load_backward_state(pixels, images, grad_images, carry, chunk_index, CHANNELS: tl.constexpr):
    """Return the pixels' gradients, and the state (transmittance, remainder).

    The remainder is the dot product of those gradients with the contribution of all splats not yet visited.
    """
    index = pixels[2]
    mask = pixels[3]
    pixel_values = _load_pixel_values(images, index, mask, CHANNELS)
    grad_pixel = _load_pixel_values(grad_images, index, mask, CHANNELS)
    remainder = grad_pixel[0] * pixel_values[0]
    is_resumed = mask & (chunk_index != 0)
    for channel in tl.static_range(1, CHANNELS + 2):
        remainder += grad_pixel[channel] * pixel_values[channel]
    transmittance = tl.where(mask, tl.load(carry + 2 * index, is_resumed, 1.0), 0.0)
    remainder = tl.where(is_resumed, tl.load(carry + 2 * index + 1, is_resumed, 0.0), remainder)
    return grad_pixel, (transmittance, remainder)


@triton.jit
def _backpropagate_splat(
    pixels, grad_pixel, state, geometry, features, GRAD_MEANS: tl.constexpr, GRAD_VALUES: tl.constexpr
):
    """Return the next state, and each pixel's terms of the splat's moments."""
    ux, uy, alpha, weight, next_transmittance = _evaluate_splat(pixels, geometry, state[0])
    grad_weight = grad_pixel[0]
    for index in tl.static_range(len(features)):
        grad_weight += grad_pixel[index + 1] * features[index]
    remainder = state[1] - grad_weight * weight
    # alpha * d loss / d alpha: the splat's own contribution, minus its occlusion of those behind it.
    is_differentiable = (weight > 0) & (alpha < MAX_ALPHA)
    grad_log_alpha = tl.where(is_differentiable, grad_weight * weight - remainder * alpha / (1 - alpha), 0.0)
    term_x = grad_log_alpha * ux
    term_y = grad_log_alpha * uy
    terms = (grad_log_alpha, term_x * ux, term_x * uy, term_y * uy)
    if GRAD_MEANS:
        terms += (term_x, term_y, weight * grad_pixel[1])
    if GRAD_VALUES:
        for index in tl.static_range(2, len(grad_pixel)):
            terms += (weight * grad_pixel[index],)
    return (next_transmittance, remainder), terms


@triton.jit
def _reduce_scatter_step(terms, LANE_BIT: tl.constexpr):
    """Halve the number of terms: of two lanes that differ in `LANE_BIT`, each sums one term of a pair for both."""
    lane = tl.arange(0, WARP_SIZE)
    is_odd = (lane & LANE_BIT) != 0
    reduced = ()
    for index in tl.static_range(0, len(terms), 2):
        if index + 1 < len(terms):
            received = tl.gather(tl.where(is_odd, terms[index], terms[index + 1]), lane ^ LANE_BIT, 0)
            reduced += (tl.where(is_odd, terms[index + 1], terms[index]) + received,)
        else:
            reduced += (terms[index] + tl.gather(terms[index], lane ^ LANE_BIT, 0),)
    return reduced


@triton.jit
def _add_moments(moments, splat, upper_terms, lower_terms):
    """Sum the terms over the tile by a butterfly reduce-scatter, and add them to `moments` with one atomic.

    Lane i receives the sum of term i, for about one shuffle per term where separate reductions take five.
    """
    terms = ()
    lane = tl.arange(0, WARP_SIZE)
    for index in tl.static_range(len(upper_terms)):
        terms += (upper_terms[index] + lower_terms[index],)
    sums = _reduce_scatter_step(terms, 1)
    sums = _reduce_scatter_step(sums, 2)
    sums = _reduce_scatter_step(sums, 4)
    sums = _reduce_scatter_step(sums, 8)
    sums = _reduce_scatter_step(sums, 16)
    tl.atomic_add(moments + splat.to(tl.int64) * len(terms) + lane, sums[0], lane < len(terms), sem="relaxed")


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def blend_backward_kernel(
    tile_starts, members, records, values, colours, depths, alphas, grad_colours, grad_depths, grad_alphas, moments,
    carry, chunk_index, width, height, CHANNELS: tl.constexpr, GRAD_MEANS: tl.constexpr, GRAD_VALUES: tl.constexpr,
):  # fmt: skip
    """Add one chunk of pairs to each splat's `moments`.

    With (ux, uy) the whitened offset and h = alpha * d loss / d alpha, a row of `moments` holds the sums over pixels of
    h * (1, ux^2, ux uy, uy^2); if `GRAD_MEANS`, then of h * (ux, uy) and the gradient of the depth; and if
    `GRAD_VALUES`, then the gradients of the values.
    """
    upper_pixels = _get_pixels(width, height, 0)
    lower_pixels = _get_pixels(width, height, TILE_SIZE // 2)
    images = (alphas, depths, colours)
    grad_images = (grad_alphas, grad_depths, grad_colours)
    grad_upper, upper_state = _load_backward_state(upper_pixels, images, grad_images, carry, chunk_index, CHANNELS)
    grad_lower, lower_state = _load_backward_state(lower_pixels, images, grad_images, carry, chunk_index, CHANNELS)
    start = tl.load(tile_starts + tl.program_id(0))
    stop = tl.load(tile_starts + tl.program_id(0) + 1)
    while (start < stop) & _has_active_pixel(upper_state, lower_state):
        splats, batch_geometry, batch_features = _load_splat_batch(members, records, values, start, stop, CHANNELS)
        for lane in range(tl.minimum(stop - start, WARP_SIZE)):
            geometry = _broadcast_lane(batch_geometry, lane)
            features = _broadcast_lane(batch_features, lane)
            upper_state, upper_terms = _backpropagate_splat(
                upper_pixels, grad_upper, upper_state, geometry, features, GRAD_MEANS, GRAD_VALUES
            )
            lower_state, lower_terms = _backpropagate_splat(
                lower_pixels, grad_lower, lower_state, geometry, features, GRAD_MEANS, GRAD_VALUES
            )
            _add_moments(moments, _broadcast_lane((splats,), lane)[0], upper_terms, lower_terms)
        start += WARP_SIZE
    for index in tl.static_range(2):
        tl.store(carry + 2 * upper_pixels[2] + index, upper_state[index], upper_pixels[3])
        tl.store(carry + 2 * lower_pixels[2] + index, lower_state[index], lower_pixels[3])
