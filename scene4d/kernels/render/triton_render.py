"""The host code of the Triton rasteriser: cull, project, bin by tile and depth, blend."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scene4d.geometry.cameras import Camera
from scene4d.kernels import counting_sort
from scene4d.kernels.binning import TileBins
from scene4d.kernels.dispatch import ceil_divide
from scene4d.kernels.render import triton_blend, triton_project

MAX_CHANNELS = 16  # per pass: each channel costs registers, and a lane in the backward reduction


class ProjectionArguments(NamedTuple):
    """The trailing arguments of all three projection kernels."""

    camera_from_world: Tensor
    intrinsics: Tensor
    distortion: Tensor
    gaussian_count: int
    width: int
    height: int
    lens: str


class BinnedSplats(NamedTuple):
    """Projected Gaussians. A splat is one Gaussian in one view."""

    visible_indices: Tensor | None  # view * gaussian_count + gaussian of each splat; None if nothing was culled
    records: Tensor  # [splats, RECORD_SIZE]
    bins: TileBins
    projection: ProjectionArguments


def render_views(gaussians: list[Tensor], camera: Camera, camera_from_world: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the blended values, depth and alpha of (means, quaternions, scales, opacities, values)."""
    *geometry, values = gaussians
    with torch.cuda.device_of(values):
        splats = project_and_bin(geometry, camera, camera_from_world)
        if values.shape[1] <= MAX_CHANNELS:
            return _BlendFunction.apply(*gaussians, splats)
        passes = [_BlendFunction.apply(*geometry, part.contiguous(), splats) for part in values.split(MAX_CHANNELS, 1)]
    _, depth, alpha = passes[0]
    return torch.cat([blended for blended, _, _ in passes], -1), depth, alpha


def _count_blocks(element_count: int) -> int:
    return ceil_divide(element_count, triton_project.BLOCK_SIZE.value)


def project_and_bin(geometry: Sequence[Tensor], camera: Camera, camera_from_world: Tensor) -> BinnedSplats:
    """Project (means, quaternions, scales, opacities) into each view, and bin the splats by tile.

    Only large scenes are culled first: for a small one, the additional device synchronisation costs more than it saves.
    """
    means, _, scales, opacities = geometry
    gaussian_count = means.shape[0]
    view_count = camera_from_world.shape[0]
    projection = ProjectionArguments(
        camera_from_world,
        camera.intrinsics,
        camera.distortion,
        gaussian_count,
        camera.width,
        camera.height,
        camera.lens,
    )
    visible_indices = None
    splat_count = view_count * gaussian_count
    if splat_count > counting_sort.MAX_GAUSSIANS:
        is_visible = means.new_empty(splat_count, dtype=torch.bool)
        triton_project.cull_kernel[(view_count * _count_blocks(gaussian_count),)](
            means, scales, opacities, is_visible, view_count, *projection
        )
        visible_indices = is_visible.nonzero()
        splat_count = len(visible_indices)
    records = means.new_empty(splat_count, triton_blend.RECORD_SIZE.value)
    depths = means.new_empty(splat_count)
    boxes = means.new_empty(4, splat_count, dtype=torch.int32)
    if splat_count:
        triton_project.project_forward_kernel[(_count_blocks(splat_count),)](
            *geometry, visible_indices, records, depths, boxes, splat_count, *projection
        )
    tile_rows = ceil_divide(camera.height, triton_blend.TILE_SIZE.value)
    tile_columns = ceil_divide(camera.width, triton_blend.TILE_SIZE.value)
    bins = TileBins(boxes, view_count * tile_rows * tile_columns, (0, tile_columns), depths)
    return BinnedSplats(visible_indices, records, bins, projection)


def blend_splats(splats: BinnedSplats, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Alpha-blend `values` [gaussians, channels]. Return them, depth and alpha as [views, height, width, ...]."""
    _, records, bins, projection = splats
    shape = (projection.camera_from_world.shape[0], projection.height, projection.width)
    channel_count = values.shape[1]
    images = (values.new_empty(*shape, channel_count), values.new_empty(shape), values.new_empty(shape))
    carry = values.new_empty(shape)
    for chunk_index, (tile_starts, members) in enumerate(bins):
        triton_blend.blend_forward_kernel[(bins.tile_count,)](
            tile_starts, members, records, values, *images,
            carry, chunk_index, projection.width, projection.height, channel_count, num_warps=1,
        )  # fmt: skip
    return images


def accumulate_gradients(
    splats: BinnedSplats,
    gaussians: Sequence[Tensor],
    images: Sequence[Tensor],
    grad_images: Sequence[Tensor],
    grad_gaussians: Sequence[Tensor | None],
) -> None:
    """Backpropagate `grad_images` through blending and projection, and add to each of `grad_gaussians` that is set."""
    visible_indices, records, bins, projection = splats
    *geometry, values = gaussians
    splat_count = records.shape[0]
    channel_count = values.shape[1]
    needs_grad_means = grad_gaussians[0] is not None
    needs_grad_values = grad_gaussians[4] is not None
    moment_count = 4 + 3 * needs_grad_means + channel_count * needs_grad_values
    moments = values.new_zeros(splat_count, moment_count)
    carry = values.new_empty(*images[1].shape, 2)
    for chunk_index, (tile_starts, members) in enumerate(bins):
        triton_blend.blend_backward_kernel[(bins.tile_count,)](
            tile_starts, members, records, values, *images, *grad_images, moments, carry, chunk_index,
            projection.width, projection.height, channel_count, needs_grad_means, needs_grad_values, num_warps=1,
        )  # fmt: skip
    if splat_count:
        triton_project.project_backward_kernel[(_count_blocks(splat_count),)](
            *geometry, visible_indices, moments, *grad_gaussians, splat_count, *projection, channel_count, moment_count
        )


class _BlendFunction(torch.autograd.Function):
    """Blends projected splats. The backward pass continues through the projection, to the Gaussians."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        *gaussians, splats = arguments
        images = blend_splats(splats, gaussians[4])
        ctx.save_for_backward(splats.visible_indices, splats.records, *gaussians, *images)
        ctx.bins = splats.bins
        ctx.projection = splats.projection
        return images

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_images: Tensor) -> tuple:
        visible_indices, records, *saved = ctx.saved_tensors
        gaussians = saved[:5]
        images = saved[5:]
        gradients = [
            torch.empty_like(tensor) if needs_grad else None
            for tensor, needs_grad in zip(gaussians, ctx.needs_input_grad[:5], strict=True)
        ]
        torch._foreach_zero_([gradient for gradient in gradients if gradient is not None])
        splats = BinnedSplats(visible_indices, records, ctx.bins, ctx.projection)
        accumulate_gradients(splats, gaussians, images, [gradient.contiguous() for gradient in grad_images], gradients)
        return *gradients, None
