from functools import partial

import pytest
import torch

from scene4d.f4d.module import Foundation4DModule
from scene4d.f4d.optimisation import (
    MAX_CONSECUTIVE_SKIPS,
    DivergenceError,
    GradientGuard,
    SchedulerConfig,
    make_parameter_groups,
)
from scene4d.f4d.stages import Stage
from tests.support import models


def test_layer_decay_halves_the_rate_of_each_lower_encoder_layer():
    stage = Stage(learning_rate=1.0, encoder_rate=0.8)
    module = Foundation4DModule(models.make_model(["det"]), stage=stage)
    groups = make_parameter_groups(module, stage, layer_decay=0.5)
    rates = {id(parameter): group["lr"] for group in groups for parameter in group["params"]}
    expected = {
        "aggregator.special": 1.0,
        "encoder.vit.norm.weight": 0.8,
        "encoder.vit.blocks.1.mlp.fc1.weight": 0.4,
        "encoder.vit.blocks.0.norm1.bias": 0.2,
        "encoder.vit.pos_embed": 0.1,
    }
    assert {name: rates[id(module.model.get_parameter(name))] for name in expected} == pytest.approx(expected)
    assert len(rates) == len(list(module.parameters()))


def test_torch_scheduler_gets_the_total_steps():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 0.1)
    config = SchedulerConfig(partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.1))
    assert config.build(optimizer, 70)["scheduler"].total_steps == 70


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fused", [True, False])
def test_skipped_step_changes_neither_weights_nor_optimizer_state(fused, device):
    def train(gradients):
        parameter = torch.nn.Parameter(torch.ones(3, device=device))
        optimizer = torch.optim.AdamW([parameter], 0.1, fused=fused)
        guard = GradientGuard()
        for gradient in gradients:
            parameter.grad = torch.tensor([gradient, 1, -2.0], device=device)
            guard.process_gradients(optimizer, 1.0, clip_by_value=False)
            optimizer.step()
        return parameter, optimizer.state[parameter], guard

    *actual, guard = train([3.0, torch.nan, torch.inf, -1.0])
    *expected, _ = train([3.0, -1.0])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert guard.skipped_count == 2
    guard.raise_if_diverged()
    with pytest.raises(DivergenceError):
        train([torch.nan] * MAX_CONSECUTIVE_SKIPS + [1.0])[2].raise_if_diverged()
