"""The public multi-camera feature sampling of deformable attention."""

from jaxtyping import Float, Int
from torch import Tensor

from scene4d.kernels.dispatch import Backend, check_shape, get_compute_dtype, should_use_triton
from scene4d.kernels.sampling import ops, reference


def sample_cameras(
    features: Float[Tensor, "n cameras rows columns heads dim"],
    camera: Int[Tensor, "n queries heads points"],
    where: Float[Tensor, "n queries heads points 2"],
    weights: Float[Tensor, "n queries heads points"],
    *,
    backend: Backend = "auto",
) -> Float[Tensor, "n queries heads dim"]:
    """For each query and head, sum weighted bilinear samples, each from its own camera's feature map.

    Args:
        features: The feature maps.
        camera: The camera index of each sample; -1 skips the sample.
        where: (x, y) of each sample, from -1 to 1 between an image's outer edges. Padding repeats the border.
        weights: The weight of each sample.
        backend: `auto`, `triton` or `torch`.
    """
    check_shape("features", features, "n", "cameras", "rows", "columns", "heads", "dim")
    check_shape("camera", camera, len(features), "queries", features.shape[4], "points")
    check_shape("where", where, *camera.shape, 2)
    check_shape("weights", weights, *camera.shape)
    dtype = get_compute_dtype(features)
    positions = where.to(dtype)
    weights = weights.to(dtype)
    if should_use_triton(backend, features):
        return ops.sample_features(*(tensor.contiguous() for tensor in (features, camera, positions, weights)))
    return reference.sample_features(features.to(dtype), camera, positions, weights)
