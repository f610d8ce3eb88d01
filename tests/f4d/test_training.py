"""The module's losses and gradients, for every combination of tasks, stages and ablations."""

from types import SimpleNamespace

import pytest
import torch
import torchvision

from scene4d.f4d.losses.balance import TaskBalance
from scene4d.geometry.boxes import Boxes
from scene4d.io.driving import IGNORE_LABEL
from scene4d.metrics.rendering import load_lpips
from scene4d.utils.errors import UserError
from tests.support import models

TASK_GROUPS = ["geo", "det", "occ", "geo_det", "geo_occ", "det_occ", "geo_det_occ", "all"]


def clear_labels(batch):
    """Return the batch with labels that exist but are empty."""
    return batch.replace(
        depth=torch.zeros_like(batch.depth),
        semantics=torch.full_like(batch.semantics, IGNORE_LABEL),
        boxes=Boxes.empty(*batch.frames.shape),
        occupancy=torch.full_like(batch.occupancy, IGNORE_LABEL),
        held_out=batch.held_out and clear_labels(batch.held_out.replace(occupancy=batch.occupancy)),
    )


def remove_labels(batch):
    """Return the batch as a dataset without labels gives it."""
    missing_labels = dict.fromkeys(("depth", "semantics", "boxes", "has_boxes", "occupancy"))
    return batch.replace(**missing_labels, held_out=batch.held_out.replace(**missing_labels))


def compute_finite_gradients(module, batch):
    """Return the gradient of each trainable parameter, and assert that all exist and are finite."""
    module.zero_grad()
    loss = module.balance(module.compute_losses(batch))
    loss.backward()
    assert loss.isfinite()
    gradients = {name: parameter.grad for name, parameter in module.named_parameters() if parameter.requires_grad}
    assert [name for name, gradient in gradients.items() if gradient is None or not gradient.isfinite().all()] == []
    return gradients


def assert_every_parameter_trains(module, batch):
    gradients = compute_finite_gradients(module, batch)
    assert [name for name, gradient in gradients.items() if not gradient.any()] == []
    compute_finite_gradients(module, clear_labels(batch))
    compute_finite_gradients(module, remove_labels(batch))


@pytest.mark.parametrize("stage", ["short", "long", "gaussians", "joint"])
@pytest.mark.parametrize("tasks", TASK_GROUPS)
def test_every_task_group_and_stage_reaches_each_trainable_parameter(tasks, stage):
    model = models.make_model(models.get_config(f"tasks={tasks}")["tasks"])
    if stage == "gaussians" and tasks != "all":
        with pytest.raises(UserError, match="tasks=all"):
            models.make_module(model, stage)
        return

    assert_every_parameter_trains(models.make_module(model, stage), models.make_batch())

    children = dict(model.named_children())
    trained = {name for name, child in children.items() if any(value.requires_grad for value in child.parameters())}
    built = children.keys() - {"extra"}
    frozen_by_stage = {
        "short": {"gaussians"},
        "long": {"gaussians", "encoder"},
        "gaussians": built - {"gaussians"},
        "joint": {"encoder"},
    }
    assert trained == built - frozen_by_stage[stage]


@pytest.mark.parametrize(
    "ablation",
    [
        {"cross_attention": "global"},
        {"pose_layout": "per_image"},
        {"semantics": False},
        {"deformable": False},
        {"denoising_groups": 0},
        {"detection_2d": False},
        {"lifting": "lss"},
    ],
    ids=str,
)
def test_each_ablation_trains_and_changes_the_loss(ablation):
    batch = models.make_batch(lens="ftheta")
    losses = []
    for changes in ({}, ablation):
        module = models.make_module(models.make_model(**changes))
        torch.manual_seed(0)
        losses.append(module.balance(module.compute_losses(batch)).item())
    assert losses[0] != losses[1]
    assert_every_parameter_trains(module, batch)
    assert module.model.eval()(batch).world_from_camera.isfinite().all()


def test_normalised_losses_are_invariant_to_the_scale_of_the_scene():
    batch = models.make_batch()
    scaled_batch = batch.replace(depth=3 * batch.depth)
    for name in ("world_from_camera", "vehicle_from_camera"):
        poses = getattr(batch, name).clone()
        poses[..., :3, 3] *= 3
        setattr(scaled_batch, name, poses)
    normalised = models.make_module(models.make_model(["geo"]), "short", metric_scale=False)
    metric = models.make_module(normalised.model, "short")

    expected = normalised.compute_losses(batch)
    torch.testing.assert_close(normalised.compute_losses(scaled_batch), expected, rtol=1e-3, atol=1e-4)
    assert metric.compute_losses(scaled_batch)["geo"]["depth"] > 1.5 * metric.compute_losses(batch)["geo"]["depth"]


def test_lpips_loss_reaches_the_gaussian_head(monkeypatch):
    random_features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    monkeypatch.setattr(torchvision.models, "vgg16", lambda weights: SimpleNamespace(features=random_features))
    monkeypatch.setattr("scene4d.metrics.rendering.load_lpips", load_lpips.__wrapped__)
    module = models.make_module(models.make_model(["geo", "gs"]), "gaussians", lpips=0.2)
    module.compute_losses(models.make_batch(image_size=(56, 56)))["gs"]["lpips"].backward()
    assert module.model.gaussians.dpt.output.weight.grad.any()


def test_activation_checkpointing_changes_no_gradient():
    batch = models.make_batch(size=2)
    gradients = []
    for recompute in (False, True):
        module = models.make_module(models.make_model())
        module.model.encoder.requires_grad_(True)
        module.model.set_runtime(recompute=recompute)
        torch.manual_seed(0)
        gradients.append(compute_finite_gradients(module, batch))
    torch.testing.assert_close(*gradients)


def test_poses_and_losses_stay_float32_under_bf16():
    batch = models.make_batch()
    module = models.make_module(models.make_model())
    with torch.autocast("cpu", torch.bfloat16):
        prediction = module.model(batch)
        terms_by_task = module.compute_losses(batch)
    assert prediction.world_from_camera.dtype == prediction.dense.depth.dtype == torch.float32
    assert {term.dtype for terms in terms_by_task.values() for term in terms.values()} == {torch.float32}
    rotation = prediction.world_from_camera[..., :3, :3]
    torch.testing.assert_close(rotation @ rotation.mT, torch.eye(3).expand_as(rotation), atol=1e-5, rtol=0)


def test_learned_weights_converge_to_each_tasks_inverse_magnitude_even_for_a_negative_loss():
    balance = TaskBalance({"geo": 1.0, "det": 0.5, "occ": 1.0}, learned=True)
    terms = {"geo": {"a": torch.tensor(-0.25)}, "det": {"a": torch.tensor(8.0)}, "occ": {"a": torch.tensor(0.0)}}
    optimizer = torch.optim.SGD(balance.parameters(), 0.2)
    for _ in range(100):
        optimizer.zero_grad()
        balance(terms).backward()
        optimizer.step()
    weights = {task: (-log_variance).exp().item() for task, log_variance in balance.log_variances.items()}
    assert weights == pytest.approx({"geo": 4.0, "det": 0.25, "occ": 1.0}, rel=1e-3)
