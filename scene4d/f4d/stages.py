"""A training stage: which parameters it trains, at what learning rate, and on which windows."""

from collections.abc import Collection
from dataclasses import dataclass

from scene4d.datamodules.driving.source import LabelKind
from scene4d.f4d.model import Foundation4D
from scene4d.utils.errors import UserError, make_unknown_choice_error

_TRAINED_PARTS = ("perception", "gaussians", "all")
_LABELS_BY_TASK: dict[str, tuple[LabelKind, ...]] = {
    "geo": ("depth", "semantics"),
    "det": ("boxes",),
    "occ": ("occupancy",),
    "gs": ("depth", "semantics", "boxes"),
}


def get_required_labels(tasks: Collection[str], model: Foundation4D | None = None) -> set[LabelKind]:
    """Return the labels that the losses of `tasks` read, and those of the extra heads of `model`."""
    labels = {label for task in tasks for label in _LABELS_BY_TASK[task]}
    if model is not None:
        labels.update(label for head in model.extra_heads.values() for label in head.labels)
    return labels


@dataclass(frozen=True)
class Stage:
    """The `stage` config group.

    Attributes:
        name: Names the stage's checkpoint, and seeds its sequence of batches.
        trains: `perception` (all but the Gaussian head), `gaussians` or `all`.
        steps: Optimizer steps, unless the Trainer has `max_steps` or `max_epochs`.
        learning_rate: The peak of the schedule.
        encoder_rate: The encoder's learning rate as a multiple of `learning_rate`; 0 freezes the encoder.
        window: Timestamps per window.
        max_stride: Longest interval between the timestamps of a window, in seconds.
        weight_decay: Applies to weight matrices only.
    """

    name: str = "short"
    trains: str = "perception"
    steps: int = 170_000
    learning_rate: float = 3e-4
    encoder_rate: float = 0.1
    window: int = 4
    max_stride: float = 8 / 30
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        if self.trains not in _TRAINED_PARTS:
            raise make_unknown_choice_error("stage.trains", self.trains, _TRAINED_PARTS)
        if not isinstance(self.steps, int) or self.steps < 0:
            raise UserError(f"stage.steps must be an integer >= 0, got {self.steps!r}.")
        if not self.learning_rate > 0:
            raise UserError(f"stage.learning_rate must be > 0, got {self.learning_rate!r}.")

    def select_tasks(self, tasks: Collection[str]) -> tuple[str, ...]:
        """Return those of `tasks`, or of the names of extra heads, whose losses this stage minimises."""
        if self.trains == "all":
            return tuple(tasks)
        return tuple(task for task in tasks if (task == "gs") == (self.trains == "gaussians"))

    def freeze_parameters(self, model: Foundation4D) -> None:
        """Set `requires_grad` on every parameter of `model`."""
        if not self.select_tasks(model.tasks):
            raise UserError(
                f"Stage {self.name} trains only the Gaussian head, so it needs tasks=all, got {list(model.tasks)}."
            )
        model.requires_grad_(self.trains != "gaussians")
        if model.gaussians:
            model.gaussians.requires_grad_(self.trains != "perception")
        if not self.encoder_rate:
            model.encoder.requires_grad_(False)
