"""A Trainer from the config groups `trainer`, `callbacks` and `logger`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import Logger

from scene4d.experiments.config.instantiate import instantiate_target
from scene4d.experiments.specs.base import Node
from scene4d.experiments.specs.trainer import TrainerCommandConfig
from scene4d.training.loggers import build_loggers
from scene4d.training.monitor import resolve_monitor_mode
from scene4d.training.trainer import as_list, create_trainer, translate_trainer_errors
from scene4d.utils.errors import UserError


def build_trainer(
    config: TrainerCommandConfig,
    output_directory: Path,
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Logger] | None = None,
    is_training: bool = False,
    **overrides: Any,
) -> Trainer:
    """Return the Trainer of a command.

    Args:
        config: The command's config.
        output_directory: The run's directory.
        callbacks: They run before the config's.
        loggers: Those of `build_loggers`, if the run shares them between several Trainers.
        is_training: Whether the Trainer will fit.
        overrides: Arguments of `Trainer` that replace the config's.
    """
    with translate_trainer_errors():
        options = instantiate_target(config.trainer.model_dump()) | overrides
        named_callbacks = [_build_callback(name, node) for name, node in config.callbacks.items() if node is not None]
    options["callbacks"] = [*named_callbacks, *as_list(options["callbacks"])]
    for callback in options["callbacks"]:
        if not isinstance(callback, Callback):
            raise UserError(f"A callback's _target_ must derive from pytorch_lightning.Callback, got {callback!r}.")
    if loggers is None:
        loggers = build_loggers(config.logger.name, output_directory)
    return create_trainer(options, output_directory, loggers, callbacks, is_training)


def _build_callback(name: str, node: Node) -> Any:
    """Instantiate a node of `callbacks`. `mode: auto` stands for the direction of the node's `monitor`."""
    if node.get("mode") != "auto":
        return instantiate_target(node)
    if node.get("monitor") is None:
        raise UserError(f"callbacks.{name} needs a metric: set monitor= or callbacks.{name}.monitor=.")
    return instantiate_target(node, mode=resolve_monitor_mode(node["monitor"], "auto", f"callbacks.{name}.mode"))
