"""The weighted sum of the tasks' losses."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from scene4d.f4d.losses.common import LossTerms


class TaskBalance(nn.Module):
    """Fixed task weights, optionally with uncertainty weighting: exp(-s) L + s for learned s (Kendall et al., 2018)."""

    def __init__(self, weights: Mapping[str, float], learned: bool = False) -> None:
        super().__init__()
        self.weights = dict(weights)
        self.log_variances = nn.ParameterDict({task: nn.Parameter(torch.zeros(())) for task in weights if learned})

    def forward(self, terms_by_task: Mapping[str, LossTerms]) -> Tensor:
        task_losses = []
        for task, terms in terms_by_task.items():
            losses = self.weights[task] * torch.stack([term.float() for term in terms.values()])
            if task not in self.log_variances:
                task_losses.append(losses.sum())
                continue
            # A confidence loss can be negative, which would drive s to minus infinity, so s is fitted to sum(|L|).
            log_variance = self.log_variances[task].squeeze()
            magnitude = losses.detach().abs().sum()
            variance_loss = ((-log_variance).exp() * magnitude + log_variance) * (magnitude > 0)
            weighted_loss = (-log_variance.detach()).exp() * losses.sum()
            task_losses.append(weighted_loss + variance_loss - variance_loss.detach())
        return torch.stack(task_losses).sum()
