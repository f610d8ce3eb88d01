"""Construction of Lightning's Trainer: precision, accelerator, strategy, cluster environment and checkpoint I/O."""

import logging
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning_fabric.plugins import TorchCheckpointIO
from lightning_fabric.plugins.environments import ClusterEnvironment, LightningEnvironment, SLURMEnvironment
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, ModelCheckpoint, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from scene4d.f4d.checkpoints import read_tensors
from scene4d.io.files import atomic_write
from scene4d.training import distributed
from scene4d.training.callbacks.progress import StepProgressBar
from scene4d.training.callbacks.stop_signals import StopSignalHandler
from scene4d.training.fsdp import ShardedStrategy
from scene4d.utils import signals
from scene4d.utils.errors import UserError

_PRECISIONS = ("32", "32-true", "bf16", "bf16-mixed", "16", "16-mixed")
_IGNORED_WARNINGS = (
    "does not have many workers",
    "GPU available but not used",
    "LeafSpec",
    "in eval mode",
    "logging interval",
    "`broadcast_buffers` is deprecated",
    "across ranks is zero",
    "`srun` command is available",
    "exists and is not empty",
)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint completely or not at all, and reads one without unpickling code."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic_write(Path(path)) as temporary_path, temporary_path.open("wb") as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        return read_tensors(Path(path))


def create_trainer(
    options: Mapping[str, Any],
    output_directory: Path,
    loggers: Sequence[Logger],
    callbacks: Sequence[Callback] = (),
    is_training: bool = False,
) -> Trainer:
    """Return a Trainer.

    Args:
        options: Every argument of `Trainer`, with the extensions of `configs/trainer/default.yaml`.
        output_directory: The run's directory.
        loggers: Used unless `options` has its own.
        callbacks: They run before those of `options`.
        is_training: Whether the Trainer will fit. Only then does `strategy=fsdp` shard the model.
    """
    _configure_lightning_output()
    options = dict(options)
    options["accelerator"] = resolve_accelerator(options["accelerator"])
    uses_gpu = options["accelerator"] in ("gpu", "cuda") and torch.cuda.is_available()
    if uses_gpu:
        torch.set_float32_matmul_precision("high")
    options["precision"] = _resolve_precision(options["precision"], uses_gpu)
    if options["strategy"] == "fsdp" and not is_training:
        options["strategy"] = "auto"
    options |= _resolve_strategy(options, uses_gpu)

    all_callbacks = [StopSignalHandler(), *callbacks, *as_list(options["callbacks"])]
    if options["enable_progress_bar"] and not any(isinstance(callback, ProgressBar) for callback in all_callbacks):
        all_callbacks.append(StepProgressBar())
    for callback in all_callbacks:
        if isinstance(callback, ModelCheckpoint):
            _place_model_checkpoint(callback, output_directory / "checkpoints")
    has_checkpoint_callback = any(isinstance(callback, Checkpoint) for callback in all_callbacks)
    plugins = as_list(options["plugins"])
    options |= {
        "callbacks": all_callbacks,
        "plugins": [AtomicCheckpointIO(), *_select_cluster_environment(plugins), *plugins],
        "logger": list(loggers) if options["logger"] in (None, True) else options["logger"],
        "default_root_dir": options["default_root_dir"] or output_directory,
        # Otherwise Lightning would add a ModelCheckpoint of its own.
        "enable_checkpointing": options["enable_checkpointing"] and has_checkpoint_callback,
    }
    try:
        return Trainer(**options)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise _make_trainer_error(error) from error


@contextmanager
def translate_trainer_errors() -> Iterator[None]:
    """Around calls into Lightning: report a misconfiguration as a `UserError`, and Ctrl-C as itself."""
    try:
        yield
    except (MisconfigurationException, ModuleNotFoundError) as error:  # some callbacks need an optional package
        raise _make_trainer_error(error) from error
    except RuntimeError as error:
        if not str(error).startswith("Early stopping conditioned on metric"):
            raise
        raise _make_trainer_error(error) from error
    except signals.RunStopped:
        # Callbacks never raise KeyboardInterrupt, on which Lightning kills the other ranks and exits with status 1.
        signals.raise_if_stop_requested()
        raise


def resolve_accelerator(accelerator: Any) -> Any:
    """Return CUDA or the CPU for `auto`. Lightning would also choose Apple's MPS, which has no float64 for poses."""
    if accelerator == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if accelerator == "mps" or (accelerator == "gpu" and torch.backends.mps.is_available()):
        raise UserError(f"trainer.accelerator={accelerator} selects MPS, which has no float64. Use auto or cpu.")
    return accelerator


def as_list(value: Any) -> list[Any]:
    """Return a Trainer argument that may be None, one object or a list, as a list."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _make_trainer_error(error: Exception) -> UserError:
    return UserError(f"Lightning refuses the trainer settings: {' '.join(str(error).split())}")


def _configure_lightning_output() -> None:
    """Hide Lightning's start-up messages, but not the output of the profilers and callbacks that the user chose."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in ("pytorch_lightning.profilers", "pytorch_lightning.callbacks"):
        logging.getLogger(name).setLevel(logging.INFO)
    for message in _IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", f".*{message}")


def _resolve_precision(precision: Any, uses_gpu: bool) -> Any:
    if precision is None:
        return "bf16-mixed" if uses_gpu and torch.cuda.is_bf16_supported(False) else "32-true"
    if str(precision) not in _PRECISIONS:
        raise UserError(
            f"Poses and losses need float32, so trainer.precision must be one of {', '.join(_PRECISIONS)}, "
            f"got {precision!r}."
        )
    return precision


def _resolve_strategy(options: Mapping[str, Any], uses_gpu: bool) -> dict[str, Any]:
    """Return the arguments of the Trainer that replace `strategy` and `devices`."""
    strategy = options["strategy"]
    # Broadcasting buffers is a collective in each forward pass, and ranks validate unequal numbers of windows.
    make_ddp_strategy = partial(DDPStrategy, broadcast_buffers=False)
    if strategy == "ddp_one_device":
        _, device_count = distributed.get_node_and_device_count({"trainer": options})
        devices = [torch.device("cuda:0" if uses_gpu else "cpu")] * device_count
        return {"strategy": make_ddp_strategy(parallel_devices=devices, process_group_backend="gloo"), "devices": 1}
    if strategy == "fsdp":
        if str(options["precision"]).startswith("16") or options["gradient_clip_algorithm"] == "value":
            raise UserError(
                "trainer.strategy=fsdp needs bf16 or float32 and clipping by norm, got trainer.precision="
                f"{options['precision']} and trainer.gradient_clip_algorithm={options['gradient_clip_algorithm']}."
            )
        return {"strategy": ShardedStrategy(math.prod(distributed.get_node_and_device_count({"trainer": options})))}
    if "fsdp" in str(strategy).lower():
        raise UserError(f"trainer.strategy={strategy} is a variant of FSDP1. Use trainer.strategy=fsdp.")
    if isinstance(strategy, str) and any(launcher in strategy for launcher in ("spawn", "fork", "notebook")):
        raise UserError(f"trainer.strategy={strategy} would lose the metrics in its child processes. Use ddp.")
    has_several_ranks = options["devices"] != 1 or options["num_nodes"] != 1
    return {"strategy": make_ddp_strategy()} if strategy == "ddp" or (strategy == "auto" and has_several_ranks) else {}


def _select_cluster_environment(plugins: Sequence[Any]) -> list[ClusterEnvironment]:
    """Lightning would treat any process in a Slurm allocation as one of its tasks, and requeue by its own rules."""
    has_environment = any(isinstance(plugin, ClusterEnvironment) for plugin in plugins)
    if has_environment or "SLURM_NTASKS" not in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        return []
    is_slurm_task = distributed.get_slurm_task_count() > 1
    return [SLURMEnvironment(auto_requeue=False) if is_slurm_task else LightningEnvironment()]


def _place_model_checkpoint(callback: ModelCheckpoint, directory: Path) -> None:
    """Default to the run's directory, since Lightning's default changes with the log's version at every restart."""
    if callback.dirpath is None:
        callback.dirpath = os.path.realpath(directory)
    if callback.dirpath == os.path.realpath(directory):
        callback.CHECKPOINT_NAME_LAST = "latest"  # last.ckpt means that the last stage has begun
