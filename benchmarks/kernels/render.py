"""`render_gaussians` beside gsplat, and FreeOcc's anchored update beside the same Adam steps through gsplat."""

import importlib
import math
from functools import cache, partial

import torch

from benchmarks.kernels.case import (
    DEVICE,
    HAS_GPU,
    UNTUNED,
    BenchmarkCase,
    MinimumWork,
    compute_relative_error,
    count_bytes,
    is_peer_available,
    rand,
    randn,
    run_passes,
    tensor,
)
from scene4d.freeocc.mapping.gaussian_optimiser import AnchoredUpdate
from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3_torch import make_pose, rotate_vectors, yaw_to_rotation
from scene4d.kernels import fit_gaussians, render_gaussians
from scene4d.kernels.render.constants import BLUR_VARIANCE, MIN_ALPHA, MIN_TRANSMITTANCE
from scene4d.kernels.render.fit import fit_with_autograd

FORWARD_FLOPS_PER_PAIR = 20  # for one Gaussian at one pixel
BACKWARD_FLOPS_PER_PAIR = 40


def make_scene(count, width, height, sigma_pixels, view_count=1, sector_count=1):
    """Fill `sector_count` frusta around the origin with Gaussians. Return them, the camera and the views' poses."""
    focal_length = 0.9 * width
    depths = 2 + 6 * rand(count, 1)
    means = torch.cat([(rand(count, 2) - 0.5) * tensor([width, height]) / focal_length * depths, depths], 1)
    yaws = torch.arange(sector_count, device=DEVICE) * 2 * torch.pi / sector_count
    rotations = yaw_to_rotation(yaws).roll((-1, -1), (1, 2))  # about the camera's y axis
    sectors = torch.arange(count, device=DEVICE) * sector_count // count
    means = rotate_vectors(rotations.mT[sectors], means)
    quaternions = randn(count, 4)
    scales = sigma_pixels * depths / focal_length * (0.5 + rand(count, 3))
    gaussians = [means, quaternions, scales, rand(count), rand(count, 3)]
    camera = Camera.pinhole(focal_length, focal_length, (width - 1) / 2, (height - 1) / 2, width, height).to(DEVICE)
    return gaussians, camera, make_pose(rotations[:view_count], torch.zeros(view_count, 3, device=DEVICE))


def estimate_minimum_work(gaussians, camera, sigma_pixels, view_count, sector_count, trainable):
    """Count the pixels that Gaussians of the typical size cover before those pixels terminate."""
    opacities = gaussians[3].detach()
    pixel_count = camera.width * camera.height
    area = 2 * math.pi * (sigma_pixels**2 + BLUR_VARIANCE) / sector_count
    visible_fraction = min(-math.log(MIN_TRANSMITTANCE) * pixel_count / (area * opacities.sum().item()), 1)
    pair_count = view_count * visible_fraction * area * (opacities / MIN_ALPHA).log().relu().sum().item()
    input_bytes = count_bytes(gaussians[0]) + count_bytes(*gaussians[1:]) * view_count / sector_count
    forward_bytes = input_bytes + view_count * pixel_count * 5 * 4
    if not trainable:
        return MinimumWork(pair_count * FORWARD_FLOPS_PER_PAIR, forward_bytes)
    flop_count = pair_count * (FORWARD_FLOPS_PER_PAIR + BACKWARD_FLOPS_PER_PAIR)
    return MinimumWork(flop_count, 2 * forward_bytes + count_bytes(*trainable))


def make_gsplat_renderers(camera, poses):
    """Return, by name, functions from the Gaussians to gsplat's (colour and depth, alpha)."""
    if not is_peer_available("gsplat"):
        return {}
    rasterise = partial(importlib.import_module("gsplat").rasterization, render_mode="RGB+D")
    matrices = (camera.compute_matrix() + tensor([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])).repeat(len(poses), 1, 1)

    def render(*gaussians, packed):
        return rasterise(*gaussians, poses, matrices, camera.width, camera.height, packed=packed)[:2]

    return {"gsplat, packed": partial(render, packed=True), "gsplat, dense": partial(render, packed=False)}


def unpack_gsplat_outputs(image, alpha, *gradients):
    return [image[..., :3], image[..., 3], alpha[..., 0], *gradients]


def make_render_case(count, width, height, sigma_pixels, with_backward, view_count=1, sector_count=1, fix_means=False):
    gaussians, camera, poses = make_scene(count, width, height, sigma_pixels, view_count, sector_count)
    first_trainable = int(fix_means)
    trainable = [x.requires_grad_() for x in gaussians[first_trainable:]]
    grad_outputs = None
    gsplat_grad_outputs = None
    if with_backward:
        grad_outputs = [randn(view_count, height, width, *channels) for channels in ((3,), (), ())]
        grad_colour, grad_depth, grad_alpha = grad_outputs
        gsplat_grad_outputs = [torch.cat([grad_colour, grad_depth[..., None]], -1), grad_alpha[..., None]]

    def run_scene4d():
        return run_passes(lambda: render_gaussians(*gaussians, camera, poses)[:3], trainable, grad_outputs)

    def run_gsplat(render):
        return unpack_gsplat_outputs(*run_passes(partial(render, *gaussians), trainable, gsplat_grad_outputs))

    @cache
    def compute_expected():
        inputs = [x.detach().double().requires_grad_(x.requires_grad) for x in gaussians]
        gradients = grad_outputs and [x.double() for x in grad_outputs]
        return run_passes(lambda: render_gaussians(*inputs, camera, poses)[:3], inputs[first_trainable:], gradients)

    def compute_error(result):
        return compute_relative_error(result, compute_expected())

    implementations = {"scene4d": run_scene4d}
    for name, render in make_gsplat_renderers(camera, poses).items():
        implementations[name] = partial(run_gsplat, render)
    work = estimate_minimum_work(gaussians, camera, sigma_pixels, view_count, sector_count, with_backward and trainable)
    return BenchmarkCase(implementations, compute_error, 0.03, work)


def make_update_case(count, width, height, sigma_pixels):
    """Fit with FreeOcc's default settings. The error is that of the changes to the Gaussians."""
    gaussians, camera, poses = make_scene(count, width, height, sigma_pixels)
    fitting = AnchoredUpdate().make_fit_settings(spacing=0.02)
    image = rand(height, width, 3)
    depth = (2 + rand(height, width)) * (rand(height, width) > 0.1)

    def fit_through_scene4d():
        render = partial(render_gaussians, camera=camera, camera_from_world=poses)
        return fit_with_autograd(render, gaussians, image, depth, fitting)

    def fit_through_gsplat(render):
        return fit_with_autograd(lambda *x: unpack_gsplat_outputs(*render(*x)), gaussians, image, depth, fitting)

    def compute_changes(fitted):
        return [after - before for after, before in zip(fitted[1:], gaussians[1:], strict=True)]

    @cache
    def compute_expected():
        return compute_changes(fit_gaussians(*(x.double() for x in gaussians), camera, image, depth, fitting))

    def compute_error(result):
        return compute_relative_error(compute_changes(result), compute_expected())

    implementations = {"scene4d": partial(fit_gaussians, *gaussians, camera, image, depth, fitting)}
    if HAS_GPU:
        implementations["scene4d, by autograd"] = fit_through_scene4d
    for name, render in make_gsplat_renderers(camera, poses).items():
        implementations[name] = partial(fit_through_gsplat, render)
    step_work = estimate_minimum_work(gaussians, camera, sigma_pixels, 1, 1, gaussians[1:])
    work = MinimumWork(fitting.steps * step_work.flop_count, fitting.steps * step_work.byte_count)
    return BenchmarkCase(implementations, compute_error, 0.03, work)


def iterate_cases():
    for with_backward, passes in ((False, "forward"), (True, "with backward")):
        bind_case = partial(partial, make_render_case, with_backward=with_backward)
        yield f"render 20k, 6 x 56x32, {passes}", bind_case(20_000, 56, 32, 0.7, view_count=6, sector_count=6)
        yield f"render 200k anchored, 270x180, {passes}", bind_case(200_000, 270, 180, 0.7, fix_means=True)
        if HAS_GPU:
            yield f"render 300k, 640x480, {passes}", bind_case(300_000, 640, 480, 2)
            yield f"render 1M, 1200x680, {passes}", bind_case(10**6, 1200, 680, 2)
            yield f"render 6.4M, 518x518, {passes}", bind_case(6_400_000, 518, 518, 0.7, sector_count=6)
            make_case = bind_case(6_400_000, 518, 518, 0.7, view_count=6, sector_count=6)
            yield f"render 6.4M, 6 x 518x518, {passes}", make_case
            yield f"render 2.5M, 1920x1080, {passes}, {UNTUNED}", bind_case(2_500_000, 1920, 1080, 1.3)
        make_case = bind_case(37_001, 333, 251, 3, view_count=2, sector_count=3)
        yield f"render 37k, 2 x 333x251, {passes}, {UNTUNED}", make_case
    yield "anchored update 50k, 165x124", partial(make_update_case, 50_000, 165, 124, 0.7)
    yield "anchored update 200k, 270x180", partial(make_update_case, 200_000, 270, 180, 0.7)
    yield f"anchored update 91k, 320x240, {UNTUNED}", partial(make_update_case, 91_003, 320, 240, 1.2)
