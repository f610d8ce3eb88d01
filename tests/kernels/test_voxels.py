import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scene4d.geometry.gaussians import compute_covariance
from scene4d.geometry.grids import VoxelGrid
from scene4d.kernels import gaussians_to_voxels
from scene4d.utils.errors import UserError
from tests.support import equations
from tests.support.kernels import assert_close, compute_gradients, make_leaf_tensors, parametrize_backends

GRID = VoxelGrid((-0.7, 0.3, 2.0), 0.25, (7, 5, 3))
MIN_OCCUPANCY = 0.05  # features are compared only above it: far from every Gaussian, the cut-off determines them


def make_gaussians(count, channel_count, grid=GRID, scale=0.2, seed=0):
    """Return (means, covariances, opacities, features). Some of the Gaussians are outside `grid`."""
    torch.manual_seed(seed)
    means = torch.tensor(grid.origin) + (torch.rand(count, 3) * 1.4 - 0.2) * torch.tensor(grid.extent)
    covariances = compute_covariance(scale * (0.3 + torch.rand(count, 3)), torch.randn(count, 4))
    return means, covariances, 0.1 + 0.9 * torch.rand(count), torch.randn(count, channel_count)


def assert_matches_equations(gaussians, grid, backend, device, index=None, at=None):
    inputs = make_leaf_tensors(gaussians, device)
    inputs_float64 = make_leaf_tensors(gaussians, dtype=torch.float64)
    *geometry, table = inputs_float64
    centres = grid.compute_centres(dtype=torch.float64)
    occupancy, features = equations.aggregate_voxels(
        *geometry, table if index is None else table[index], centres if at is None else centres[tuple(at.T)]
    )
    options = {name: value.to(device) for name, value in (("index", index), ("at", at)) if value is not None}

    voxels = gaussians_to_voxels(*inputs, grid, backend=backend, **options)

    mask = occupancy[..., None] > MIN_OCCUPANCY
    actual = (voxels.occupancy, voxels.features * mask.to(device))
    expected = (occupancy, features * mask)
    assert_close(actual, expected, 2e-3)
    assert_close(compute_gradients(actual, inputs), compute_gradients(expected, inputs_float64), 5e-3)


@parametrize_backends
@pytest.mark.parametrize(("count", "channel_count", "scale"), [(45, 5, 0.2), (1, 5, 3.0), (70, 0, 0.05), (9, 131, 0.4)])
def test_values_and_gradients_match_the_equations(backend, device, count, channel_count, scale):
    assert_matches_equations(make_gaussians(count, channel_count, scale=scale), GRID, backend, device)


@parametrize_backends
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 13)])
def test_grids_thinner_than_a_tile_match_the_equations(backend, device, shape):
    grid = VoxelGrid((0.0, 0.0, 0.0), 0.25, shape)
    assert_matches_equations(make_gaussians(6, 5, grid), grid, backend, device)


@parametrize_backends
@pytest.mark.usefixtures("large_scene_path")
def test_pair_culling_keeps_oblique_elongated_gaussians(backend, device):
    grid = VoxelGrid((0.0, 0.0, 0.0), 0.25, (11, 9, 10))
    means, _, opacities, features = make_gaussians(12, 5, grid)
    covariances = compute_covariance(torch.tensor([0.08, 0.12, 0.5]).expand(12, 3), torch.randn(12, 4))
    assert_matches_equations([means, covariances, opacities, features], grid, backend, device)


@parametrize_backends
def test_indexed_features_at_selected_voxels_match_the_equations(backend, device):
    *geometry, table = make_gaussians(20, 5)
    at = torch.tensor([[6, 4, 2], [0, 0, 0], [3, 2, 1], [0, 0, 0], [3, 3, 1]])
    assert_matches_equations([*geometry, table[:4]], GRID, backend, device, index=torch.arange(20) % 4, at=at)


@parametrize_backends
def test_result_is_independent_of_chunk_size(backend, device, monkeypatch):
    monkeypatch.setattr("scene4d.kernels.cell_ranges.CHUNK_SIZE", 50)
    if backend == "triton":
        monkeypatch.setattr("scene4d.kernels.binning.CHUNK_SIZE", 17)
    assert_matches_equations(make_gaussians(12, 5), GRID, backend, device)


@parametrize_backends
@pytest.mark.parametrize("is_indexed", [False, True])
def test_result_is_independent_of_shard_size(backend, device, is_indexed, monkeypatch):
    if backend == "triton":
        monkeypatch.setattr("scene4d.kernels.voxels.triton_aggregate.SHARD_SIZE", 1)
    gaussians = make_gaussians(150, 2)
    *geometry, table = (tensor.to(device) for tensor in gaussians)
    index = None
    if is_indexed:
        permutation = torch.randperm(150, device=device)
        table = table[permutation]
        index = permutation.argsort()

    actual = gaussians_to_voxels(*geometry, table, GRID, index=index, backend=backend)

    assert_close(actual, gaussians_to_voxels(*make_leaf_tensors(gaussians, dtype=torch.float64), GRID), 2e-3)


@parametrize_backends
@pytest.mark.usefixtures("large_scene_path")  # the interpreter is slow to rank-sort a long list
@pytest.mark.parametrize("sigmas", [3.05, 4.05, 4.6, 4.9, 5.1])
def test_many_distant_gaussians_still_add_occupancy(backend, device, sigmas):
    count = 3000
    grid = VoxelGrid((-0.5, -0.5, -0.5), 1.0, (1, 1, 1))
    means = torch.tensor([sigmas, 0, 0]).expand(count, 3)
    covariances = torch.eye(3).expand(count, 3, 3)
    inputs = make_leaf_tensors([means, covariances, torch.ones(count), torch.ones(count, 0)], device)
    expected = 1 - (1 - math.exp(-(sigmas**2) / 2)) ** count
    assert gaussians_to_voxels(*inputs, grid, backend=backend).occupancy.item() == pytest.approx(expected, abs=0.01)


@parametrize_backends
@pytest.mark.parametrize("count", [0, 3])
def test_no_gaussian_in_range_gives_zeros(backend, device, count):
    means, *attributes = make_gaussians(count, 5)
    inputs = make_leaf_tensors([means + 1e12, *attributes], device)

    voxels = gaussians_to_voxels(*inputs, GRID, backend=backend)

    assert voxels.features.shape == (*GRID.shape, 5)
    assert not any(tensor.any() for tensor in (*voxels, *compute_gradients(voxels, inputs)))


@parametrize_backends
def test_degenerate_gaussians_give_finite_results(backend, device):
    means, covariances, opacities, features = make_gaussians(4, 5)
    means[0] = GRID.compute_centres()[2, 2, 1]
    covariances[0] = 0  # a point on a voxel centre
    covariances[1] = 0.04  # rank one
    opacities[2] = 0
    inputs = make_leaf_tensors([means, covariances, opacities, features], device)

    voxels = gaussians_to_voxels(*inputs, GRID, backend=backend)

    assert voxels.occupancy[2, 2, 1] > 0.999
    assert all(tensor.isfinite().all() for tensor in (*voxels, *compute_gradients(voxels, inputs)))


@parametrize_backends
def test_gaussian_with_nan_is_skipped(backend, device):
    inputs = [tensor.to(device) for tensor in make_gaussians(6, 5)]
    means, covariances = inputs[:2]
    means[0, 1] = torch.nan
    covariances[1, 2, 2] = torch.nan
    expected = gaussians_to_voxels(*(tensor[2:] for tensor in inputs), GRID, backend=backend)
    assert_close(gaussians_to_voxels(*inputs, GRID, backend=backend), expected, 1e-3)


@given(st.integers(1, 40), st.floats(0.02, 2.0), st.integers(0, 1000))
def test_occupancy_is_within_the_cutoff_tolerance(count, scale, seed):
    gaussians = make_gaussians(count, 0, scale=scale, seed=seed)
    centres = GRID.compute_centres(dtype=torch.float64)
    expected, _ = equations.aggregate_voxels(*(tensor.double() for tensor in gaussians), centres)
    assert (gaussians_to_voxels(*gaussians, GRID).occupancy - expected).abs().max() < 0.01


@pytest.mark.gpu
def test_large_grid_matches_the_reference():
    grid = VoxelGrid((0.0, 0.0, 0.0), 0.1, (210, 190, 65))  # more tiles than 16-bit keys can index
    inputs = make_leaf_tensors(make_gaussians(50_000, 5, grid, scale=0.1), "cuda")

    triton_voxels = gaussians_to_voxels(*inputs, grid, backend="triton")
    reference_voxels = gaussians_to_voxels(*inputs, grid, backend="torch")

    mask = reference_voxels.occupancy[..., None] > MIN_OCCUPANCY
    actual = (triton_voxels.occupancy, triton_voxels.features * mask)
    expected = (reference_voxels.occupancy, reference_voxels.features * mask)
    assert_close(actual, expected, 2e-3)
    assert_close(compute_gradients(actual, inputs), compute_gradients(expected, inputs), 5e-3)


def test_invalid_arguments_are_named_in_the_error():
    gaussians = make_gaussians(3, 2)
    means, covariances, opacities, features = gaussians
    with pytest.raises(ValueError, match=r"opacities must have shape \[3\], got \[3, 1\]"):
        gaussians_to_voxels(means, covariances, opacities[:, None], features, GRID)
    with pytest.raises(ValueError, match="3 rows of features, got 3"):
        gaussians_to_voxels(*gaussians, GRID, index=torch.tensor([0, 1, 3]))
    with pytest.raises(ValueError, match=r"grid of shape \(7, 5, 3\), got \[0, 5, 0\]"):
        gaussians_to_voxels(*gaussians, GRID, at=torch.tensor([[0, 5, 0]]))
    with pytest.raises(UserError, match="Did you mean triton"):
        gaussians_to_voxels(*gaussians, GRID, backend="tritn")
