"""The public Gaussian rasteriser."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from scene4d.geometry.cameras import Camera
from scene4d.kernels.dispatch import Backend, check_shape, get_compute_dtype, should_use_triton
from scene4d.kernels.render import reference


class Rendering(NamedTuple):
    """Alpha-composited images. They are premultiplied: divide by `alpha` to get weighted means."""

    colour: Float[Tensor, "views height width channels"]
    depth: Float[Tensor, "views height width"]  # z-depth, in metres
    alpha: Float[Tensor, "views height width"]
    normals: Float[Tensor, "views height width 3"] | None


def render_gaussians(
    means: Float[Tensor, "n 3"],
    quaternions: Float[Tensor, "n 4"],
    scales: Float[Tensor, "n 3"],
    opacities: Float[Tensor, " n"],
    colours: Float[Tensor, "n channels"],
    camera: Camera,
    camera_from_world: Float[Tensor, "views 4 4"],
    *,
    normals: Float[Tensor, "n 3"] | None = None,
    backend: Backend = "auto",
) -> Rendering:
    """Splat Gaussians front to back over black. The result is differentiable in the Gaussians, not cameras or poses.

    Args:
        means: In the world frame, in metres.
        quaternions: wxyz, of any length.
        scales: Standard deviations in metres, not their logarithms.
        opacities: In 0..1, not logits.
        colours: Any number of channels.
        camera: One camera per view, or one for all views.
        camera_from_world: The pose of each view.
        normals: Composited like colours, and left in the frame in which they are given.
        backend: `auto`, `triton` or `torch`.
    """
    values = colours
    if normals is not None:
        check_shape("colours", colours, len(means), "channels")
        check_shape("normals", normals, len(means), 3)
        values = torch.cat([colours, normals], 1)
    gaussians, camera, poses = prepare_inputs(
        (means, quaternions, scales, opacities, values), camera, camera_from_world
    )
    render_views: Callable[..., tuple[Tensor, Tensor, Tensor]] = reference.render_views
    if should_use_triton(backend, means):
        from scene4d.kernels.render import triton_render

        render_views = triton_render.render_views
    elif (
        backend == "auto"
        and means.is_cpu
        and values.shape[1] == 3
        and not any(each.requires_grad for each in gaussians)
    ):
        from scene4d.kernels.render.numba_blend import NumbaBlendFunction

        render_views = partial(reference.render_views, blend=NumbaBlendFunction.apply)
    blended, depth, alpha = render_views(gaussians, camera, poses)
    if normals is None:
        return Rendering(blended, depth, alpha, None)
    return Rendering(blended[..., :-3], depth, alpha, blended[..., -3:])


def prepare_inputs(
    gaussians: tuple[Tensor, ...], camera: Camera, camera_from_world: Tensor
) -> tuple[list[Tensor], Camera, Tensor]:
    """Check the shapes of (means, quaternions, scales, opacities, colours), and return all three arguments.

    They come back contiguous, in the compute dtype and on the device of `means`, with one camera per view.
    """
    means, quaternions, scales, opacities, colours = gaussians
    check_shape("means", means, "n", 3)
    gaussian_count = means.shape[0]
    check_shape("quaternions", quaternions, gaussian_count, 4)
    check_shape("scales", scales, gaussian_count, 3)
    check_shape("opacities", opacities, gaussian_count)
    check_shape("colours", colours, gaussian_count, "channels")
    check_shape("camera_from_world", camera_from_world, "views", 4, 4)
    dtype = get_compute_dtype(means)
    poses = camera_from_world.detach().to(means.device, dtype).contiguous()
    camera = camera.map(lambda field: field.detach().to(poses).expand(poses.shape[0], -1).contiguous())
    tensors = [(tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous() for tensor in gaussians]
    return tensors, camera, poses
