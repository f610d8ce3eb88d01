"""The kernels' equations in dense form, for float64 and autograd. They share no code with the kernels."""

import torch

from scene4d.geometry.gaussians import compute_covariance


def compute_attention(qkv, q_weight, q_bias, k_weight, k_bias, positions, grouping):
    """Masked attention over all tokens, with RoPE as a complex multiplication."""
    _, time_count, camera_count, token_count, _, _, head_dim = qkv.shape
    frequency_count = head_dim // 4
    frequencies = 100.0 ** (-torch.arange(frequency_count).to(qkv) / frequency_count)

    def apply_norm_rope(x, weight, bias):
        x = (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt() * weight + bias
        parts = []
        for axis, half in enumerate(x.chunk(2, -1)):
            rotated = torch.complex(*half.chunk(2, -1)) * torch.exp(1j * positions[:, axis, None, None] * frequencies)
            parts += [rotated.real, rotated.imag]
        return torch.cat(parts, -1).flatten(1, 3)

    q, k, v = qkv.unbind(4)
    q = apply_norm_rope(q, q_weight, q_bias)
    k = apply_norm_rope(k, k_weight, k_bias)
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / head_dim**0.5
    image = torch.arange(time_count * camera_count, device=qkv.device).repeat_interleave(token_count)
    group = {"image": image, "view": image // camera_count, "time": image % camera_count}[grouping]
    weights = scores.masked_fill(group[:, None] != group, -torch.inf).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights, v.flatten(1, 3)).reshape(v.shape).flatten(4)


def aggregate_voxels(means, covariances, opacities, features, centres):
    """Return occupancy and features at `centres` [..., 3], with no cut-off."""
    offsets = centres[..., None, :] - means
    squared_distance = torch.einsum("...ni,nij,...nj->...n", offsets, covariances.inverse(), offsets)
    posterior = (-0.5 * squared_distance + opacities.log() - 0.5 * covariances.logdet()).softmax(-1)
    return 1 - (1 - (-0.5 * squared_distance).exp()).prod(-1), posterior @ features


def project_gaussians(means, quaternions, scales, camera, camera_from_world):
    """Return pixels, blurred 2D covariances and depths. The Jacobian is that of `Camera.project`, by autograd."""
    rotation = camera_from_world[:3, :3]
    points = means @ rotation.T + camera_from_world[:3, 3]
    clamped_points = points
    if camera.lens == "pinhole":
        image_size = points.new_tensor([camera.width, camera.height])
        focal_length, principal_point = camera.intrinsics.chunk(2)
        low = (-0.15 * image_size - principal_point - 0.5) / focal_length
        high = (1.15 * image_size - principal_point - 0.5) / focal_length
        z = points[:, 2:]
        clamped_points = torch.cat([(points[:, :2] / z).clamp(low, high) * z, z], 1)
    jacobian = torch.func.jacrev(lambda p: camera.project(p)[0].sum(0))(clamped_points).transpose(0, 1) @ rotation
    covariances = jacobian @ compute_covariance(scales, quaternions) @ jacobian.mT + 0.3 * torch.eye(2).to(means)
    return camera.project(points)[0], covariances, points[:, 2]


def render_image(means, quaternions, scales, opacities, values, camera, camera_from_world):
    """Return [height, width, channels + 2]: the values, depth and alpha of one view."""
    pixels, covariances, depths = project_gaussians(means, quaternions, scales, camera, camera_from_world)
    x = torch.arange(camera.width).to(means)
    y = torch.arange(camera.height).to(means)
    grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
    values = torch.cat([values, depths[:, None], torch.ones_like(depths)[:, None]], 1)
    image = values.new_zeros(*grid.shape[:2], values.shape[1])
    transmittance = torch.ones_like(grid[..., 0])
    image_size = pixels.new_tensor([camera.width, camera.height])
    for i in depths.argsort(stable=True):
        is_outside_guard_band = ((pixels[i] + 0.5) / image_size - 0.5).abs().max() > 0.65
        if depths[i] <= 0.01 or (camera.lens == "radtan" and is_outside_guard_band):
            continue
        offsets = grid - pixels[i]
        alpha = (opacities[i] * (-0.5 * (offsets @ covariances[i].inverse() * offsets).sum(-1)).exp()).clamp(max=0.999)
        alpha = alpha * (alpha >= 1 / 255)
        next_transmittance = transmittance * (1 - alpha)
        image = image + (alpha * transmittance * (next_transmittance > 1e-4))[..., None] * values[i]
        transmittance = next_transmittance
    return image


def sample_features(features, camera_indices, positions, weights):
    """Weight every cell of every camera by a triangle filter around each sample."""
    _, camera_count, height, width, _, _ = features.shape

    def compute_axis_weights(coordinates, size):
        cell_positions = (((coordinates + 1) * size - 1) / 2).clamp(0, size - 1)
        return (1 - (cell_positions[..., None] - torch.arange(size)).abs()).relu()

    weights_x = compute_axis_weights(positions[..., 0], width)
    weights_y = compute_axis_weights(positions[..., 1], height)
    camera_weights = (camera_indices[..., None] == torch.arange(camera_count)) * weights[..., None]
    return torch.einsum("nqhpc,nqhpy,nqhpx,ncyxhd->nqhd", camera_weights, weights_y, weights_x, features)
