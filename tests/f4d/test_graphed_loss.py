import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from scene4d.f4d.graphed_loss import GraphedLoss, should_use_cuda_graph
from scene4d.f4d.losses import detection
from scene4d.f4d.runtime import require_static_shapes
from scene4d.utils.errors import UserError
from tests.support import models

TASKS = ["geo", "det", "occ"]


class HostTransferRecorder(TorchDispatchMode):
    """Records the operators that would synchronise with the host or copy from it on a GPU."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        has_mask_index = name.startswith("index") and any(
            isinstance(index, torch.Tensor) and index.dtype == torch.bool for index in _as_list(args[1:2])
        )
        is_constant = name == "lift_fresh" and args[0].ndim > 0
        if has_mask_index or is_constant or name in ("_local_scalar_dense", "nonzero", "masked_select", "_unique2"):
            self.operators.append(name)
        return function(*args, **(kwargs or {}))


def _as_list(arguments):
    return arguments[0] if arguments and isinstance(arguments[0], list | tuple) else []


def compute_gradients(module, compute_loss, batch, loss_scale=1.0):
    torch.manual_seed(0)
    module.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, batch.images.is_cuda):
        loss, values = compute_loss(batch)
    (loss_scale * loss).backward()
    return values, torch.cat([parameter.grad.flatten() for parameter in module.parameters()])


def test_static_shapes_give_the_same_losses_and_gradients():
    module = models.make_module(models.make_model(TASKS, **models.EXTENSIONS), "short")
    batch = models.make_batch()
    expected = compute_gradients(module, module._compute_total_loss, batch)

    with require_static_shapes():
        actual = compute_gradients(module, module._compute_total_loss, batch)

    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("lens", "options"),
    [("pinhole", models.EXTENSIONS), ("radtan", {"lifting": "lss", "pose_layout": "per_image"}), ("ftheta", {})],
)
def test_static_loss_needs_no_host_transfer(lens, options, monkeypatch):
    module = models.make_module(models.make_model(TASKS, **options), "short", learned=True)
    batch = models.make_batch()
    batch.camera = batch.camera.replace(lens=lens)
    # These three differ between the CPU and CUDA, where none of them involves the host.
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(detection, "solve_assignment", lambda costs, _, backend: costs.argmin(1))
    monkeypatch.setattr(torch.Tensor, "nanquantile", lambda values, _: values.nanmean())

    with require_static_shapes(), HostTransferRecorder() as static:
        module._compute_total_loss(batch)[0].backward()
    with HostTransferRecorder() as dynamic:
        module._compute_total_loss(batch)

    assert static.operators == []
    assert "nonzero" in dynamic.operators


def test_required_graph_is_refused_where_it_cannot_run():
    model = models.make_model(["geo"])
    assert not should_use_cuda_graph(model, ["geo"])
    model.set_runtime(cuda_graph=True)
    with pytest.raises(UserError, match="cuda_graph=true"):
        should_use_cuda_graph(model, ["geo"])


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [False, True])
def test_replay_follows_new_batches_and_weights(recompute):
    options = models.EXTENSIONS | {"denoising_groups": 0, "time_embedding": False}  # neither path draws noise
    module = models.make_module(models.make_model(TASKS, **options), "short").cuda()
    module.model.set_runtime(recompute=recompute)
    graphed_loss = GraphedLoss(module, module._compute_total_loss)
    windows = models.make_batch(size=3).replace(held_out=None).to("cuda")
    more_boxes = windows[2:].replace(boxes=windows[2:].boxes.pad(windows.boxes.label.shape[-1] + 8))

    for batch in (windows[:1], windows[1:2], more_boxes, windows[:1]):
        actual_values, actual = compute_gradients(module, graphed_loss, batch, loss_scale=0.5)
        expected_values, expected = compute_gradients(module, module._compute_total_loss, batch, loss_scale=0.5)

        torch.testing.assert_close(actual_values, expected_values, atol=1e-3, rtol=1e-2)
        assert (actual - expected).norm() < 0.03 * expected.norm()
        torch.optim.Adam(module.parameters(), 3e-3).step()
    assert len(graphed_loss._steps) == 2


@pytest.mark.gpu
def test_replay_draws_noise_from_the_current_seed():
    module = models.make_module(models.make_model(["det"]), "short").cuda()
    torch.nn.init.normal_(module.model.detection.regress[0][2].weight, std=0.1)
    graphed_loss = GraphedLoss(module, module._compute_total_loss)
    batch = models.make_batch().replace(held_out=None).to("cuda")

    def compute_denoising_loss(seed):
        torch.manual_seed(seed)
        return graphed_loss(batch)[1]["loss/det/denoising"].item()

    first, second, repeated = map(compute_denoising_loss, (1, 2, 1))

    assert repeated == pytest.approx(first, rel=1e-5)
    assert second != pytest.approx(first, rel=1e-5)
