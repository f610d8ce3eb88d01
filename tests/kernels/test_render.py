import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scene4d.geometry.cameras import Camera
from scene4d.geometry.se3_torch import make_pose, quaternion_to_rotation
from scene4d.kernels import Fitting, fit_gaussians, render_gaussians
from tests.support import equations
from tests.support.kernels import assert_close, compute_gradients, make_leaf_tensors, parametrize_backends

MEANS, QUATERNIONS, SCALES, OPACITIES, COLOURS = range(5)
DISTORTIONS = {
    "pinhole": [0.0] * 5,
    "radtan": [-0.1, 0.05, 0.02, -0.03, 0.01],
    "ftheta": [0.05, -0.1, 0.02, 0.01, -0.004],
}
IDENTITY_POSE = torch.eye(4)[None]


def make_views(lens="pinhole", view_count=1, width=13, height=9):
    """Return cameras and their `camera_from_world` poses, near the identity."""
    torch.manual_seed(1)
    intrinsics = torch.tensor([0.8 * width, 0.9 * width, 0.45 * width, 0.5 * height]) + 0.2 * torch.rand(view_count, 4)
    rotations = quaternion_to_rotation(torch.tensor([1.0, 0, 0, 0]) + 0.08 * torch.randn(view_count, 4))
    camera = Camera(intrinsics, torch.tensor(DISTORTIONS[lens]).expand(view_count, 5), width, height, lens)
    return camera, make_pose(rotations, 0.1 * torch.randn(view_count, 3))


def make_gaussians(count, channel_count=3, scale=0.3, seed=0):
    """Return the five tensors. Some Gaussians are outside the view, and the last of several is behind the camera."""
    torch.manual_seed(seed)
    means = (torch.rand(count, 3) - 0.5) * torch.tensor([4.0, 3.0, 2.0]) + torch.tensor([0, 0, 2.5])
    means[1:][-1:, 2] = -1
    scales = scale * (0.1 + torch.rand(count, 3))
    return [means, torch.randn(count, 4), scales, torch.rand(count), torch.rand(count, channel_count)]


def assert_matches_equations(gaussians, camera, poses, backend, device, trainable=range(5)):
    inputs = make_leaf_tensors(gaussians, device)
    inputs = [tensor.requires_grad_(index in trainable) for index, tensor in enumerate(inputs)]
    inputs_float64 = make_leaf_tensors(gaussians, dtype=torch.float64)
    camera_float64 = camera.map(torch.Tensor.double)
    images = torch.stack(
        [
            equations.render_image(*inputs_float64, camera_float64[view], pose)
            for view, pose in enumerate(poses.double())
        ]
    )
    expected = (images[..., :-2], images[..., -2], images[..., -1])

    actual = render_gaussians(*inputs, camera, poses, backend=backend)[:3]

    assert expected[2].max() > 0.01
    assert_close(actual, expected, 1e-4)
    actual_gradients = compute_gradients(actual, [inputs[index] for index in trainable])
    expected_gradients = compute_gradients(expected, [inputs_float64[index] for index in trainable])
    assert_close(actual_gradients, expected_gradients, 1e-3)


@parametrize_backends
@pytest.mark.parametrize("lens", DISTORTIONS)
def test_each_lens_matches_the_equations(backend, device, lens):
    assert_matches_equations(make_gaussians(10), *make_views(lens, view_count=2), backend, device)


@parametrize_backends
def test_opaque_gaussians_clamp_alpha_and_terminate_the_pixel(backend, device):
    gaussians = make_gaussians(40, scale=20.0)
    gaussians[OPACITIES] *= 0.3
    gaussians[OPACITIES][::6] = 1.0
    assert_matches_equations(gaussians, *make_views(width=5, height=3), backend, device)


@parametrize_backends
@pytest.mark.parametrize(("width", "height", "channel_count"), [(1, 1, 3), (3, 2, 0), (3, 2, 19)])
def test_edge_case_sizes_match_the_equations(backend, device, width, height, channel_count):
    gaussians = make_gaussians(4, channel_count, scale=1.0)
    assert_matches_equations(gaussians, *make_views(width=width, height=height), backend, device)


@parametrize_backends
@pytest.mark.parametrize("trainable", [(QUATERNIONS, SCALES, OPACITIES), (COLOURS,)])
def test_gradients_are_correct_with_frozen_parameters(backend, device, trainable):
    assert_matches_equations(make_gaussians(6), *make_views(), backend, device, trainable)


@parametrize_backends
def test_huge_gaussians_near_the_camera_render_in_small_chunks(backend, device, monkeypatch):
    monkeypatch.setattr("scene4d.kernels.cell_ranges.CHUNK_SIZE", 100)
    monkeypatch.setattr("scene4d.kernels.render.reference_blend.MAX_SAVED_PAIRS", 150)
    if backend == "triton":
        monkeypatch.setattr("scene4d.kernels.binning.CHUNK_SIZE", 7)
    gaussians = make_gaussians(7)
    gaussians[MEANS][:3] = torch.tensor([[0.2, 0.0, 0.02], [-0.1, 0.2, 0.05], [0.0, -0.3, 0.03]])
    assert_matches_equations(gaussians, make_views()[0], IDENTITY_POSE, backend, device)


@parametrize_backends
@pytest.mark.usefixtures("each_binning_path")
def test_equal_depths_blend_in_index_order_and_flat_gaussians_render(backend, device):
    gaussians = make_gaussians(6)
    gaussians[MEANS][:, 2] = 3.0
    gaussians[MEANS][2, :2] = 0  # on the optical axis
    gaussians[SCALES][0] = 0  # a point
    gaussians[SCALES][1, 0] = 0  # a disc
    assert_matches_equations(gaussians, make_views("ftheta")[0], IDENTITY_POSE, backend, device)


@parametrize_backends
@pytest.mark.usefixtures("each_binning_path")
@pytest.mark.parametrize("count", [0, 3])
def test_no_visible_gaussian_gives_zeros(backend, device, count):
    gaussians = make_gaussians(count)
    gaussians[MEANS][:] = torch.tensor([[0, 0, -5.0], [1e9, 0, 1.0], [torch.nan, 0, 1.0]])[:count]
    inputs = make_leaf_tensors(gaussians, device)

    images = render_gaussians(*inputs, *make_views(view_count=2), backend=backend)[:3]

    assert images[0].shape == (2, 9, 13, 3)
    assert not any(tensor.any() for tensor in (*images, *compute_gradients(images, inputs)))


@parametrize_backends
def test_gaussian_beyond_the_turning_point_of_barrel_distortion_is_culled(backend, device):
    camera = Camera(torch.tensor([10.0, 10, 3, 3]), torch.tensor([-0.25, 0, 0, 0, 0]), 7, 7, "radtan")
    gaussians = make_gaussians(1)
    gaussians[MEANS][0] = torch.tensor([2.0, 0, 1])  # the polynomial maps this to the image centre
    gaussians[OPACITIES][0] = 1
    rendering = render_gaussians(*make_leaf_tensors(gaussians, device), camera, IDENTITY_POSE, backend=backend)
    assert not rendering.alpha.any()


@parametrize_backends
def test_normals_blend_like_colours_under_autocast(backend, device):
    inputs = make_leaf_tensors(make_gaussians(4), device)
    with torch.autocast(device, torch.bfloat16):
        actual = render_gaussians(*inputs, *make_views(), normals=-inputs[COLOURS], backend=backend)
    expected = render_gaussians(*inputs, *make_views(), backend="torch").colour
    assert_close([actual.colour, actual.normals], [expected, -expected], 1e-4)


@pytest.mark.parametrize("lens", ["pinhole", "ftheta"])
def test_default_cpu_rendering_without_gradients_matches_the_reference(lens):
    gaussians = make_gaussians(40)
    gaussians[OPACITIES][:20] = 1.0
    gaussians[0][5] = torch.nan
    views = make_views(lens, view_count=2)
    assert_close(
        render_gaussians(*gaussians, *views)[:3], render_gaussians(*gaussians, *views, backend="torch")[:3], 1e-5
    )


def fit_with_equations(gaussians, camera, image, depth, fitting):
    """Run `torch.optim.Adam` on the dense float64 equations."""
    means, quaternions, scales, opacities, colours = gaussians
    initial = [means / fitting.unit, quaternions, scales.log(), opacities.logit(1e-3), colours]
    parameters = make_leaf_tensors(initial, dtype=torch.float64)
    groups = [{"params": [tensor], "lr": rate} for tensor, rate in zip(parameters, fitting.rates, strict=True)]
    optimiser = torch.optim.Adam(groups, betas=fitting.betas, eps=fitting.eps)

    def activate_parameters():
        scaled_means, quaternions, log_scales, logits, colours = parameters
        return [scaled_means * fitting.unit, quaternions, log_scales.exp(), logits.sigmoid(), colours]

    for _ in range(fitting.steps):
        view = equations.render_image(*activate_parameters(), camera.map(torch.Tensor.double), torch.eye(4).double())
        depth_loss = (view[..., 3] - view[..., 4] * depth).square()
        pixel_loss = (view[..., :3] - image).square().sum(-1) + fitting.depth_weight * depth_loss
        optimiser.zero_grad()
        pixel_loss[depth > 0].sum().backward()
        optimiser.step()
    return activate_parameters()


@parametrize_backends
@pytest.mark.parametrize("means_rate", [0, 0.1])
def test_fit_matches_adam_on_the_equations(backend, device, means_rate):
    gaussians = make_gaussians(6)
    gaussians[OPACITIES][0] = 1.0
    camera = make_views(width=9, height=5)[0][0]
    image = torch.rand(5, 9, 3)
    depth = (4 * torch.rand(5, 9) - 1).relu()
    fitting = Fitting(3, (means_rate, 0.03, 0.1, 0.3, 0.02), depth_weight=0.5, unit=0.2, betas=(0.8, 0.99), eps=1e-2)
    inputs = [tensor.to(device, copy=True) for tensor in gaussians]

    actual = fit_gaussians(*inputs, camera, image, depth, fitting, backend=backend)

    assert_close(inputs, gaussians, 0)
    assert_close(actual, fit_with_equations(gaussians, camera, image, depth, fitting), 1e-4)


@pytest.mark.parametrize("scale", [0.05, 1.0])
def test_default_cpu_fit_matches_adam_on_the_equations(scale):
    gaussians = make_gaussians(30, scale=scale)
    gaussians[OPACITIES][:20] = 1.0  # clamps alpha, and terminates pixels
    camera = make_views(width=9, height=5)[0][0]
    image = torch.rand(5, 9, 3)
    depth = (4 * torch.rand(5, 9) - 1).relu()
    fitting = Fitting(3, (0.1, 0.03, 0.1, 0.3, 0.02), depth_weight=0.5, unit=0.2, betas=(0.8, 0.99), eps=1e-2)

    actual = fit_gaussians(*gaussians, camera, image, depth, fitting)

    assert_close(actual, fit_with_equations(gaussians, camera, image, depth, fitting), 1e-4)


@given(st.integers(1, 60), st.floats(0.01, 5.0), st.sampled_from(list(DISTORTIONS)), st.integers(0, 1000))
def test_colour_of_white_gaussians_equals_alpha(count, scale, lens, seed):
    geometry = make_gaussians(count, scale=scale, seed=seed)[:4]
    rendering = render_gaussians(*geometry, torch.ones(count, 1), *make_views(lens))
    assert_close([rendering.colour[..., 0]], [rendering.alpha], 1e-6)
    assert 0 <= rendering.alpha.min() <= rendering.alpha.max() <= 1


@pytest.mark.gpu
@pytest.mark.usefixtures("each_binning_path")
@pytest.mark.parametrize("lens", DISTORTIONS)
def test_large_scene_matches_the_reference(lens):
    inputs = make_leaf_tensors(make_gaussians(60_000, scale=0.01), "cuda")
    views = make_views(lens, view_count=3, width=301, height=203)

    actual = render_gaussians(*inputs, *views, backend="triton")[:3]
    expected = render_gaussians(*inputs, *views, backend="torch")[:3]

    assert_close(actual, expected, 2e-3)
    assert_close(compute_gradients(actual, inputs), compute_gradients(expected, inputs), 2e-2)


def test_projection_equations_match_gsplat():
    gsplat = pytest.importorskip("gsplat.cuda._torch_impl")
    means, quaternions, scales, *_ = make_gaussians(200)
    camera, poses = make_views()
    matrix = camera.compute_matrix() + torch.tensor([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])  # gsplat's pixel centres
    covariances, _ = gsplat._quat_scale_to_covar_preci(quaternions, scales, compute_preci=False)
    _, expected_pixels, expected_depths, conics, _ = gsplat._fully_fused_projection(
        means, covariances, poses, matrix, 13, 9
    )

    pixels, covariances_2d, depths = equations.project_gaussians(means, quaternions, scales, camera[0], poses[0])

    actual = (pixels + 0.5, covariances_2d.inverse().flatten(1)[:, [0, 1, 3]], depths)
    expected = (expected_pixels, conics, expected_depths)
    assert_close([tensor[:-1] for tensor in actual], [tensor[0, :-1] for tensor in expected], 1e-5)
