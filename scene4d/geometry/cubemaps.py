"""Cubemaps. Face 2a looks along +axis a, and face 2a + 1 along -axis a; a face's x and y are the next two axes."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor


def splat_cubemap(
    directions: Float[Tensor, "b n 3"], values: Float[Tensor, "b n k"], size: int
) -> Float[Tensor, "b 6 k size size"]:
    """Sum `values` into the texels that `directions` (of any length) point at."""
    face, coordinates = _project_to_faces(directions)
    x, y = ((coordinates + 1) * (size / 2)).long().clamp(0, size - 1).unbind(-1)
    texel_indices = ((face * size + y) * size + x)[..., None].expand_as(values)
    sums = values.new_zeros(len(values), 6 * size * size, values.shape[-1]).scatter_add(1, texel_indices, values)
    return sums.unflatten(1, (6, size, size)).movedim(-1, 2)


def sample_cubemap(cubemap: Float[Tensor, "6 k size size"], directions: Float[Tensor, "*n 3"]) -> Float[Tensor, "*n k"]:
    """Sample `cubemap` along `directions` (of any length), bilinearly within a face."""
    face, coordinates = _project_to_faces(directions.reshape(-1, 3))
    max_coordinate = 1 - 1 / cubemap.shape[-1]  # the outermost texel centre, so that no sample blends two faces
    x, y = coordinates.clamp(-max_coordinate, max_coordinate).unbind(-1)
    grid = torch.stack([x, (y + 1 + 2 * face) / 6 - 1], -1)
    stacked_faces = cubemap.transpose(0, 1).flatten(1, 2)
    values = F.grid_sample(stacked_faces[None], grid[None, None], align_corners=False)
    return values[0, :, 0].T.unflatten(0, directions.shape[:-1])


def _project_to_faces(directions: Float[Tensor, "*n 3"]) -> tuple[Int64[Tensor, "*n"], Float[Tensor, "*n 2"]]:
    """Return each direction's face, and its (x, y) on that face in -1..1."""
    major_axis = directions.abs().argmax(-1, keepdim=True)
    permuted = directions.gather(-1, (major_axis + torch.arange(3, device=major_axis.device)) % 3)
    return 2 * major_axis[..., 0] + (permuted[..., 0] < 0), permuted[..., 1:] / permuted[..., :1].abs()
