import urllib.error

import numpy as np
import pytest
import torch
import torchvision
from sklearn.metrics import jaccard_score
from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure

from scene4d.geometry.grids import VoxelGrid
from scene4d.io.driving import IGNORE_LABEL
from scene4d.metrics.occupancy import OccupancyMetric
from scene4d.metrics.rendering import RenderMetric, compute_lpips, load_lpips
from scene4d.utils.errors import UserError

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_occupancy_equals_scikit_learn_on_pooled_voxels(device):
    rng = np.random.default_rng(0)
    predicted = rng.choice([0, 0, 1, 2, 3], (3, 8, 8, 3))
    truth = rng.choice([0, 0, 1, 2, IGNORE_LABEL], (3, 8, 8, 3))
    metric = OccupancyMetric("abcd", VoxelGrid((-40, -40, 0), 10, (8, 8, 3)))
    for samples in (slice(0, 2), 2):  # a batch, then a single sample
        metric.update(*(torch.from_numpy(labels[samples]).byte().to(device) for labels in (predicted, truth)))

    metrics = metric.compute()

    valid_mask = truth != IGNORE_LABEL
    near_mask = valid_mask & (np.hypot(*np.mgrid[-35:40:10, -35:40:10]) < 25)[..., None]
    for suffix, mask in {"": valid_mask, "/0-25m": near_mask}.items():
        assert metrics[f"occupancy/iou{suffix}"] == pytest.approx(jaccard_score(truth[mask] > 0, predicted[mask] > 0))
        class_ious = jaccard_score(truth[mask], predicted[mask], labels=[1, 2, 3], average=None)
        assert metrics[f"occupancy/miou{suffix}"] == pytest.approx(class_ious.mean())
    assert metrics["occupancy/miou_present"] == pytest.approx(metrics["occupancy/miou"] * 3 / 2)
    assert metrics["occupancy/iou/c"] == 0
    assert "occupancy/iou/d" not in metrics


@pytest.fixture
def images():
    """(rendered, truth), with more noise in the second image."""
    truth = torch.rand(2, 3, 40, 48, generator=torch.Generator().manual_seed(0))
    return (truth + truth.roll(1, -1) * torch.tensor([0.1, 0.4]).view(2, 1, 1, 1)).clamp(0, 1), truth


@pytest.mark.parametrize("device", DEVICES)
def test_psnr_and_ssim_equal_torchmetrics(images, device):
    dynamic = torch.zeros(2, 40, 48, dtype=torch.bool)
    dynamic[0, 10:20] = True
    metric = RenderMetric()
    metric.update(*(tensor.to(device) for tensor in (*images, dynamic)))

    metrics = metric.compute()

    _, ssim_map = structural_similarity_index_measure(*images, data_range=1.0, return_full_image=True)
    psnr = peak_signal_noise_ratio(*images, 1.0, dim=(1, 2, 3))
    dynamic_psnr = peak_signal_noise_ratio(*(batch[0, :, 10:20] for batch in images), 1.0)
    assert metrics["render/psnr"] == pytest.approx(float(psnr), abs=1e-4)
    assert metrics["render/psnr_dynamic"] == pytest.approx(float(dynamic_psnr), abs=1e-4)
    assert metrics["render/ssim"] == pytest.approx(float(ssim_map[..., 5:-5, 5:-5].mean()), abs=1e-5)
    assert metrics["render/ssim_dynamic"] == pytest.approx(float(ssim_map[0, :, 10:20, 5:-5].mean()), abs=1e-5)


def test_invalid_pixels_do_not_affect_the_metrics(images):
    _, truth = images
    valid = (torch.arange(48) < 30).expand(2, 40, 48)
    metric = RenderMetric()
    metric.update(truth * valid[:, None], truth, valid=valid)
    assert metric.compute() == pytest.approx({"render/psnr": 100, "render/ssim": 1}, abs=1e-4)


def test_channels_last_rendering_is_refused_not_reshaped(images):
    rendered, truth = images
    with pytest.raises(ValueError, match=r"shape \[2, 40, 48, 3\], but truth has \[2, 3, 40, 48\]"):
        RenderMetric().update(rendered.movedim(1, -1), truth)


@pytest.fixture
def set_backbone_factory(monkeypatch):
    """Return a function that replaces torchvision's SqueezeNet constructor, which would download weights."""
    load_lpips.cache_clear()
    yield lambda factory: monkeypatch.setattr(torchvision.models, "squeezenet1_1", factory)
    load_lpips.cache_clear()


def test_lpips_is_differentiable_after_validation_has_loaded_it(images, set_backbone_factory):
    untrained_backbone = torchvision.models.squeezenet1_1()
    set_backbone_factory(lambda weights: untrained_backbone)
    rendered, truth = images
    metric = RenderMetric("squeeze")
    with torch.inference_mode():
        metric.update(rendered, truth, torch.ones(2, 40, 48, dtype=torch.bool))

    distances = compute_lpips(rendered.requires_grad_(), truth, "squeeze")
    distances.sum().backward()

    assert 0 < distances[0] < distances[1]
    assert rendered.grad.any()
    assert metric.compute()["render/lpips"] == pytest.approx(distances.mean().item())
    assert metric.compute()["render/lpips_dynamic"] == pytest.approx(distances.mean().item(), rel=0.1)


def test_missing_lpips_weights_give_a_user_error(images, set_backbone_factory):
    def fail_download(weights):
        raise urllib.error.URLError("no network")

    set_backbone_factory(fail_download)
    with pytest.raises(UserError, match="could not be downloaded"):
        compute_lpips(*images, "squeeze")
