"""PSNR, SSIM and LPIPS of rendered images, over all, static and dynamic pixels."""

import functools
from typing import Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from scene4d.metrics.accumulator import SummedMetric, check_same_shape
from scene4d.utils.errors import UserError

Images = Float[Tensor, "n 3 height width"]  # RGB in 0..1
LpipsNet = Literal["alex", "vgg", "squeeze"]
# The constants of SSIM (Wang et al., 2004), for a data range of 1.
_SSIM_RADIUS = 5
_SSIM_SIGMA = 1.5
_SSIM_C1 = 0.01**2
_SSIM_C2 = 0.03**2
_MIN_MSE = 1e-10  # caps PSNR at 100 dB


def compute_ssim_map(first: Images, second: Images) -> Float[Tensor, "n height-10 width-10"]:
    """Return SSIM at each pixel whose 11 x 11 Gaussian window is inside the image, averaged over channels."""
    weights = (-0.5 * (torch.arange(-_SSIM_RADIUS, _SSIM_RADIUS + 1) / _SSIM_SIGMA).square()).softmax(0).tolist()
    moments = torch.stack([first, second, first.square() + second.square(), first * second])
    for axis in (-1, -2):  # sums of shifted slices, because a TF32 convolution would round the variances away
        length = moments.shape[axis] - 2 * _SSIM_RADIUS
        filtered = moments.narrow(axis, 0, length) * weights[0]
        for offset, weight in enumerate(weights[1:], 1):
            filtered.add_(moments.narrow(axis, offset, length), alpha=weight)
        moments = filtered
    mean_1, mean_2, mean_squares, mean_product = moments
    luminance = (2 * mean_1 * mean_2 + _SSIM_C1) / (mean_1 * mean_1 + mean_2 * mean_2 + _SSIM_C1)
    covariance = mean_product - mean_1 * mean_2
    variance_sum = mean_squares - mean_1 * mean_1 - mean_2 * mean_2
    return (luminance * (2 * covariance + _SSIM_C2) / (variance_sum + _SSIM_C2)).mean(1)


@functools.cache
def load_lpips(net: LpipsNet, device: torch.device) -> Any:
    """Load TorchMetrics' frozen LPIPS network. Call this before a long run, so that missing weights fail early."""
    from torchmetrics.image import LearnedPerceptualImagePatchSimilarity

    try:
        # Training may later use a network that validation loaded, and loading must not advance the global RNG.
        with torch.inference_mode(False), torch.random.fork_rng([]):
            return LearnedPerceptualImagePatchSimilarity(net_type=net).net.to(device)
    except OSError as error:
        raise UserError(
            f"LPIPS needs torchvision's ImageNet weights for '{net}', which could not be downloaded ({error}). "
            f"Put the file in {torch.hub.get_dir()}/checkpoints, or disable LPIPS."
        ) from error


def compute_lpips(
    first: Images, second: Images, net: LpipsNet = "vgg", per_pixel: bool = False
) -> Float[Tensor, "n ..."]:
    """Return the differentiable LPIPS distance of each image pair: [n], or [n, height, width] with `per_pixel`."""
    network = load_lpips(net, first.device)
    network.spatial = per_pixel
    distance = network(first, second, normalize=True)
    return distance[:, 0] if per_pixel else distance.flatten()


class RenderMetric(SummedMetric):
    """Evaluates each image separately, and averages images equally. An image counts for the regions that it has."""

    def __init__(self, lpips_net: LpipsNet | None = None) -> None:
        super().__init__()
        self.lpips_net = lpips_net

    @torch.no_grad()
    def update(
        self,
        rendered: Float[Tensor, "*n 3 height width"],
        truth: Float[Tensor, "*n 3 height width"],
        dynamic: Bool[Tensor, "*n height width"] | None = None,
        valid: Bool[Tensor, "*n height width"] | None = None,
    ) -> None:
        """Add images in 0..1. `dynamic` marks moving objects. Pixels outside `valid` (the ego vehicle) are skipped."""
        rendered = rendered.float().clamp(0, 1).reshape(-1, *rendered.shape[-3:])
        truth = truth.float().clamp(0, 1).reshape(-1, *truth.shape[-3:])
        check_same_shape(rendered.shape, truth.shape)
        if not len(truth):
            return
        valid = torch.ones_like(truth[:, 0], dtype=torch.bool) if valid is None else valid.reshape_as(truth[:, 0])
        rendered = rendered.where(valid[:, None], truth)  # so that no window includes the error of an invalid pixel
        region_masks = {"": valid}
        if dynamic is not None:
            dynamic = dynamic.reshape_as(valid)
            region_masks |= {"_static": valid & ~dynamic, "_dynamic": valid & dynamic}
        pixel_maps = {"psnr": (rendered - truth).square().mean(1)}
        if min(truth.shape[-2:]) > 2 * _SSIM_RADIUS:
            pixel_maps["ssim"] = compute_ssim_map(rendered, truth)
        if self.lpips_net:
            self._add_image_values("lpips", compute_lpips(rendered, truth, self.lpips_net), valid.flatten(1).any(1))
            if dynamic is not None:
                pixel_maps["lpips"] = compute_lpips(rendered, truth, self.lpips_net, per_pixel=True)
        for name, pixel_map in pixel_maps.items():
            for suffix, mask in region_masks.items():
                if name == "lpips" and not suffix:  # added above, from the standard (not upsampled) distance
                    continue
                mask = F.pad(mask, [-_SSIM_RADIUS] * 4) if name == "ssim" else mask
                pixel_counts = mask.sum((1, 2))
                means = pixel_map.where(mask, 0).sum((1, 2), dtype=torch.float64) / pixel_counts
                values = -10 * means.clamp(min=_MIN_MSE).log10() if name == "psnr" else means
                self._add_image_values(name + suffix, values, pixel_counts > 0)

    def _add_image_values(self, name: str, values: Float[Tensor, " n"], image_mask: Bool[Tensor, " n"]) -> None:
        total = values.double().where(image_mask, 0).sum()
        self.add(name, torch.stack([total, image_mask.double().sum()]).cpu().numpy())

    def compute(self) -> dict[str, float]:
        """Return the `render/` metrics."""
        return {f"render/{name}": float(total / count) for name, (total, count) in self.state.items() if count}
