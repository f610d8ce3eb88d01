"""The reference alpha blending. It visits exactly the (splat, pixel) pairs that contribute."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scene4d.kernels.cell_ranges import iterate_cells_in_ranges, select_rows
from scene4d.kernels.render.constants import MAX_ALPHA, MIN_ALPHA, MIN_TRANSMITTANCE

MAX_SAVED_PAIRS = 1 << 22  # per view; with more, the backward pass recomputes them
_MIN_ACTIVE_FRACTION = 0.8  # of the pixels; below it, dropping the pairs of terminated pixels saves time


class _PixelPairs(NamedTuple):
    """A chunk of (splat, pixel) pairs, front to back. A span is one splat's pixels in one image row."""

    span: Tensor  # [pairs]
    pixel: Tensor  # [pairs] flat index
    pixel_order: Tensor  # [pairs] stable permutation that sorts by `pixel`
    ux: Tensor  # [pairs] whitened offset along the span
    alpha: Tensor  # [pairs]
    weight: Tensor  # [pairs] alpha * transmittance
    span_splat: Tensor  # [spans]
    span_dy: Tensor  # [spans] pixel row minus the splat's y


class BlendFunction(torch.autograd.Function):
    """Blends `splats` [6, n], sorted by depth, and `values` [channels, n] into [channels + 1, pixels], alpha last.

    The rows of `splats` are x, y, 1 / std(y), 1 / std(x | y), the slope of x on y, and opacity.
    """

    @staticmethod
    def forward(ctx: Any, splats: Tensor, values: Tensor, width: int, height: int) -> Tensor:
        image = values.new_zeros(len(values) + 1, height * width)
        pair_count = 0
        ctx.image_size = (width, height)
        ctx.saved_pairs = [] if any(ctx.needs_input_grad) else None
        for pairs in _iterate_pairs(splats, width, height):
            splat = pairs.span_splat.index_select(0, pairs.span)
            for channel, channel_values in enumerate(values):
                image[channel].scatter_add_(0, pairs.pixel, channel_values.index_select(0, splat).mul_(pairs.weight))
            image[-1].scatter_add_(0, pairs.pixel, pairs.weight)
            pair_count += len(splat)
            if pair_count > MAX_SAVED_PAIRS:
                ctx.saved_pairs = None
            if ctx.saved_pairs is not None:
                ctx.saved_pairs.append(pairs)
        ctx.save_for_backward(splats, values, image)
        return image

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_image: Tensor) -> tuple:
        splats, values, image = ctx.saved_tensors
        grad_image = grad_image.contiguous()
        grad_splats = torch.zeros_like(splats)
        grad_values = torch.zeros_like(values)
        # Per pixel, minus the dot product of its gradient with the contribution of the splats not yet visited.
        negative_remainder = -(grad_image * image).sum(0).double()
        for pairs in ctx.saved_pairs or _iterate_pairs(splats, *ctx.image_size):
            splat = pairs.span_splat.index_select(0, pairs.span)
            contribution = grad_image[-1].index_select(0, pairs.pixel)
            for channel, channel_values in enumerate(values):
                grad_pixel = grad_image[channel].index_select(0, pairs.pixel)
                contribution.addcmul_(grad_pixel, channel_values.index_select(0, splat))
                if ctx.needs_input_grad[1]:
                    grad_values[channel].scatter_add_(0, splat, grad_pixel.mul_(pairs.weight))
            contribution *= pairs.weight
            # alpha * d loss / d alpha: the pair's own contribution, minus its occlusion of the pairs behind it.
            grad_log_alpha = _scan_by_pixel(contribution, pairs.pixel, pairs.pixel_order, negative_remainder)
            grad_log_alpha.mul_(pairs.alpha).div_(1 - pairs.alpha).add_(contribution)
            grad_log_alpha *= (pairs.weight > 0) & (pairs.alpha < MAX_ALPHA)
            _add_splat_gradients(grad_splats, splats, pairs, grad_log_alpha)
        return grad_splats, grad_values, None, None


def _add_splat_gradients(grad_splats: Tensor, splats: Tensor, pairs: _PixelPairs, grad_log_alpha: Tensor) -> None:
    """Apply the chain rule to log alpha = log opacity - (ux^2 + uy^2) / 2, through each span's moments in ux."""
    dy = pairs.span_dy
    moment_0, moment_1, moment_2 = (
        torch.zeros_like(dy).scatter_add_(0, pairs.span, terms)
        for terms in (grad_log_alpha, grad_log_alpha * pairs.ux, grad_log_alpha * pairs.ux * pairs.ux)
    )
    inverse_std_y, inverse_std_x, slope, opacity = select_rows(pairs.span_splat, *splats[2:])
    grad_x = moment_1 * inverse_std_x
    moment_uy = moment_0 * inverse_std_y * dy
    grad_y = moment_uy * inverse_std_y - grad_x * slope
    span_gradients = (grad_x, grad_y, -moment_uy * dy, -moment_2 / inverse_std_x, grad_x * dy, moment_0 / opacity)
    for row, gradient in enumerate(span_gradients):
        grad_splats[row].scatter_add_(0, pairs.span_splat, gradient)


def _iterate_pairs(splats: Tensor, width: int, height: int) -> Iterator[_PixelPairs]:
    """Rasterise each splat's ellipse of alpha >= MIN_ALPHA row by row, until every pixel has terminated."""
    cutoffs = 2 * (splats[5] / MIN_ALPHA).log()  # squared Mahalanobis distances
    log_transmittance = splats.new_zeros(height * width, dtype=torch.float64)
    min_log_transmittance = math.log(MIN_TRANSMITTANCE)
    for span_splat, y in iterate_cells_in_ranges(splats[1], cutoffs.sqrt() / splats[2], height):
        mean_x, mean_y, inverse_std_y, inverse_std_x, slope, opacity, cutoff = select_rows(span_splat, *splats, cutoffs)
        dy = y - mean_y
        uy_squared = (dy * inverse_std_y).square()
        span_centre = mean_x + slope * dy
        row_start = y * width
        peak_alpha = opacity * (-0.5 * uy_squared).exp()
        for span, x in iterate_cells_in_ranges(span_centre, (cutoff - uy_squared).sqrt() / inverse_std_x, width):
            pixel = row_start.index_select(0, span).add_(x)
            is_active = log_transmittance > min_log_transmittance
            if not is_active.any():
                return
            if is_active.sum() < _MIN_ACTIVE_FRACTION * len(is_active):
                span, x, pixel = select_rows(is_active.index_select(0, pixel).nonzero()[:, 0], span, x, pixel)
            centre, inverse_std, alpha = select_rows(span, span_centre, inverse_std_x, peak_alpha)
            ux = x.to(centre.dtype).sub_(centre).mul_(inverse_std)
            alpha.mul_(ux.square().mul_(-0.5).exp_()).clamp_(max=MAX_ALPHA)
            pixel_order = pixel.int().argsort(stable=True)
            transparency = 1 - alpha
            log_behind = _scan_by_pixel(transparency.log(), pixel, pixel_order, log_transmittance)
            weight = log_behind.clamp(min=min_log_transmittance).exp_().mul_(alpha).div_(transparency)
            weight.mul_(log_behind > min_log_transmittance)
            yield _PixelPairs(span, pixel, pixel_order, ux, alpha, weight, span_splat, dy)


def _scan_by_pixel(terms: Tensor, pixel: Tensor, pixel_order: Tensor, state: Tensor) -> Tensor:
    """Return the segmented inclusive prefix sum of `terms` per pixel, starting from float64 `state[pixel]`.

    All the terms are also added to `state`, in place.
    """
    terms_float64 = terms.double()
    totals = torch.zeros_like(state).scatter_add_(0, pixel, terms_float64)
    state += totals
    sorted_sums = terms_float64.index_select(0, pixel_order).cumsum_(0)
    sums = torch.empty_like(terms_float64).scatter_(0, pixel_order, sorted_sums)
    return sums.add_((state - totals.cumsum(0)).index_select(0, pixel)).to(terms.dtype)
