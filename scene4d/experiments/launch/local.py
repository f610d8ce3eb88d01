"""The local launcher: jobs run as child processes, sequentially or concurrently."""

import logging
import os
import subprocess
import time
from collections import deque
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from scene4d.experiments.config.composition import Job
from scene4d.experiments.launch import job as job_process
from scene4d.experiments.launch.run_directory import LOG_FILE
from scene4d.experiments.specs.launcher import LocalLauncherConfig
from scene4d.training.distributed import get_node_and_device_count
from scene4d.utils import signals
from scene4d.utils.errors import UserError
from scene4d.utils.threads import CORE_COUNT, CORE_COUNT_VARIABLE

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.05


def run_jobs(jobs: Mapping[Path, Job], launcher: LocalLauncherConfig) -> None:
    """Run each job in its directory, and return when all have ended.

    With `launcher.gpus`, a job sees only the GPUs assigned to it. A stop signal is forwarded to the running jobs as
    SIGTERM, and raised once they have saved their work and exited.
    """
    free_gpus = _get_gpu_names(launcher.gpus)
    max_running_count = launcher.jobs or len(free_gpus) or 1
    concurrency = min([len(jobs), *(get_concurrency(job, launcher) for job in jobs.values())])
    pending = deque((directory, _count_gpus(job, launcher)) for directory, job in jobs.items())
    running: dict[subprocess.Popen, list[str]] = {}
    with signals.defer_stop() as stop_requested:
        try:
            while (pending or running) and not stop_requested.is_set():
                if pending and len(running) < max_running_count and pending[0][1] <= len(free_gpus):
                    directory, gpu_count = pending.popleft()
                    assigned_gpus = free_gpus[:gpu_count]
                    del free_gpus[:gpu_count]
                    logger.info("[%d/%d] %s", len(jobs) - len(pending), len(jobs), directory)
                    process = _start_process(directory, assigned_gpus, concurrency, max_running_count > 1)
                    running[process] = assigned_gpus
                    continue
                time.sleep(_POLL_INTERVAL_S)
                for process in [process for process in running if process.poll() is not None]:
                    free_gpus += running.pop(process)
        finally:
            for process in running:
                process.terminate()
            for process in running:
                process.wait()
    signals.raise_if_stop_requested()


def get_concurrency(job: Job, launcher: LocalLauncherConfig) -> int:
    """Return how many jobs like `job` run at once, or raise `UserError` if it does not fit on `launcher.gpus`."""
    available_count = len(_get_gpu_names(launcher.gpus))
    required_count = _count_gpus(job, launcher)
    if required_count > available_count:
        raise UserError(f"A job needs {required_count} GPUs, but launcher.gpus has {available_count}.")
    if not required_count:
        return launcher.jobs or 1
    return min(launcher.jobs or available_count, available_count // required_count)


def _count_gpus(job: Job, launcher: LocalLauncherConfig) -> int:
    return get_node_and_device_count(job.config)[1] if launcher.gpus else 0


def _start_process(directory: Path, gpus: list[str], concurrency: int, is_concurrent: bool) -> subprocess.Popen:
    environment = os.environ | job_process.get_import_variables()
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    if concurrency > 1:
        core_count = str(max(CORE_COUNT // concurrency, 1))
        environment.setdefault("OMP_NUM_THREADS", core_count)
        environment[CORE_COUNT_VARIABLE] = core_count
    if is_concurrent:
        environment.pop("MASTER_PORT", None)  # each job needs its own rendezvous port
    arguments = job_process.get_job_arguments(directory)
    with (directory / LOG_FILE).open("a") if is_concurrent else nullcontext() as log_file:
        return subprocess.Popen(arguments, env=environment, stdout=log_file, stderr=log_file)


def _get_gpu_names(indices: list[int] | None) -> list[str]:
    """Convert indices to entries of CUDA_VISIBLE_DEVICES. As in torch, they count within that variable."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        return [str(index) for index in indices or []]
    names = [name for name in visible_devices.split(",") if name]
    if any(index >= len(names) for index in indices or []):
        raise UserError(f"launcher.gpus={indices} exceeds the {len(names)} GPUs in CUDA_VISIBLE_DEVICES.")
    return [names[index] for index in indices or []]
