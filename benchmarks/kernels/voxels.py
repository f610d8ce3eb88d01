"""`gaussians_to_voxels` beside GaussianFormer's aggregation."""

import importlib
import math
from functools import partial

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
    tensor,
)
from scene4d.geometry.gaussians import compute_covariance
from scene4d.geometry.grids import VoxelGrid
from scene4d.kernels import gaussians_to_voxels


def make_voxel_case(count, typical_scales, grid, channel_count, plane_count=0):
    """Spread `count` Gaussians uniformly over `grid`, or over `plane_count` planes, a third normal to each axis."""
    positions = rand(count, 3) * 0.999  # as fractions of the grid's extent
    if plane_count:
        plane = torch.arange(count, device=DEVICE) % plane_count
        plane_offset = 0.05 + 0.9 * (plane // 3) / (plane_count // 3 - 1)
        positions.scatter_(1, plane[:, None] % 3, plane_offset[:, None])
    means = positions * tensor(grid.extent)
    scales = tensor(typical_scales) * (0.5 + rand(count, 1))
    covariances = compute_covariance(scales, randn(count, 4))
    opacities = rand(count)
    features = randn(count, channel_count)
    precisions = covariances.double().inverse()

    # The equations in float64 with no cut-off, at the voxels of the first Gaussians.
    sampled_voxels = grid.flatten(grid.locate_points(means[:48])[0])
    centres = grid.compute_centres(DEVICE).view(-1, 3)
    expected_rows = []
    for centre in centres[sampled_voxels]:
        offsets = (centre - means).double()
        support = (-0.5 * (offsets[:, :, None] * precisions * offsets[:, None]).sum((1, 2))).exp()
        weights = support * opacities / scales.prod(1)
        expected_rows.append((1 - (1 - support).prod(), (weights / weights.sum()).float() @ features))
    expected_occupancy, expected_features = (torch.stack(column) for column in zip(*expected_rows, strict=True))

    def compute_error(result):
        occupancy, mixed_features = result
        mask = expected_occupancy > 0.1
        actual_features = mixed_features.view(grid.voxel_count, channel_count)[sampled_voxels][mask]
        occupancy_error = (occupancy.flatten()[sampled_voxels] - expected_occupancy).abs().max().item()
        return max(compute_relative_error([actual_features], [expected_features[mask]]), occupancy_error)

    def make_gaussianformer_peer(module_name):
        aggregator = importlib.import_module(module_name).LocalAggregator(3, *grid.shape, grid.origin, grid.voxel_size)
        inputs = [x[None] for x in (centres, means, opacities, features, scales, precisions.float())]
        aggregator.to(DEVICE)
        return lambda: aggregator(*inputs)[1::-1]

    implementations = {"scene4d": partial(gaussians_to_voxels, means, covariances, opacities, features, grid)}
    for name in ("local_aggregate_prob_fast", "local_aggregate_prob"):
        module_name = name if channel_count == 18 else f"{name}_{channel_count}"  # the channel count is compiled in
        if is_peer_available(module_name):
            implementations[name] = make_gaussianformer_peer(module_name)
    pair_count = 4 / 3 * math.pi * (3 * scales / grid.voxel_size).prod(1).sum().item()  # within 3 sigma
    byte_count = count_bytes(means, covariances, opacities, features) + grid.voxel_count * (channel_count + 1) * 4
    work = MinimumWork(pair_count * (15 + 2 * channel_count), byte_count, "tf32")
    return BenchmarkCase(implementations, compute_error, 0.01, work)


def iterate_cases():
    origin = (0.0, 0.0, 0.0)
    room = VoxelGrid(origin, 0.08, (100, 75, 40))
    street = VoxelGrid(origin, 0.5, (200, 200, 16))
    for channel_count in (18, 512) if HAS_GPU else (18,):
        make_case = partial(make_voxel_case, 10**6, (0.01, 0.01, 0.05), room, channel_count, plane_count=9)
        yield f"voxels room, {channel_count} channels", make_case
        make_case = partial(make_voxel_case, 25_600, (0.4, 0.4, 0.8), street, channel_count)
        yield f"voxels street, {channel_count} channels", make_case
    if HAS_GPU:
        fine_room = VoxelGrid(origin, 0.02, (400, 300, 160))
        make_case = partial(make_voxel_case, 10**6, (0.01, 0.01, 0.03), fine_room, 18, plane_count=9)
        yield "voxels room at 2 cm, 18 channels", make_case
    hall = VoxelGrid(origin, 0.2, (151, 93, 27))
    yield f"voxels hall, 18 channels, {UNTUNED}", partial(make_voxel_case, 144_001, (0.05, 0.12, 0.2), hall, 18)
