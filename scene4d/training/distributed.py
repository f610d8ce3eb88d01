"""This process's rank in its job, from environment variables alone. Imports neither torch nor Lightning."""

import os
from collections.abc import Mapping
from typing import Any

from scene4d.utils.errors import UserError


def is_global_zero() -> bool:
    """Return whether this process is the job's first rank, which writes the results."""
    if "TORCHELASTIC_RUN_ID" in os.environ:  # under `srun torchrun`, SLURM_PROCID numbers the agents, not the ranks
        return _get_integer("RANK") == 0
    if "RANK" in os.environ:  # the ranks that Lightning starts inherit RANK, and differ in LOCAL_RANK
        return _get_integer("RANK") == _get_integer("LOCAL_RANK") == 0
    return not any(_get_integer(name) for name in ("LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def get_slurm_task_count() -> int:
    """Return the number of tasks in this process's `srun` step; 1 in a batch script or an `salloc` shell."""
    return _get_integer("SLURM_STEP_NUM_TASKS", default=1)


def get_launched_process_count() -> int:
    """Return the number of copies of this command that torchrun or Slurm has started."""
    return _get_integer("WORLD_SIZE", default=1) if "TORCHELASTIC_RUN_ID" in os.environ else get_slurm_task_count()


def get_node_and_device_count(config: Mapping[str, Any]) -> tuple[int, int]:
    """Return the number of nodes of a job's config, and the number of ranks on each."""
    trainer = config.get("trainer", {})
    devices = trainer.get("devices", 1)
    device_count = len(devices) if isinstance(devices, list) else devices
    if not isinstance(device_count, int) or device_count < 1:
        raise UserError(f"This way of launching needs a number or a list as trainer.devices, got {devices!r}.")
    return trainer.get("num_nodes", 1), device_count


def validate_launched_processes(config: Mapping[str, Any]) -> None:
    """Refuse copies of a command that are not the ranks of one job, since they would overwrite each other's files."""
    process_count = get_launched_process_count()
    if process_count == 1:
        return
    if not config.get("out"):
        raise UserError("Ranks started by torchrun or Slurm need out=DIRECTORY, so that they share one.")
    node_count, device_count = get_node_and_device_count(config)
    if node_count * device_count != process_count:
        raise UserError(
            f"{process_count} ranks were started, but trainer.devices x trainer.num_nodes is "
            f"{device_count} x {node_count}."
        )


def _get_integer(variable: str, default: int = 0) -> int:
    value = os.environ.get(variable) or default
    try:
        return int(value)
    except ValueError:
        raise UserError(f"The environment variable {variable} must be an integer, got {value!r}.") from None
