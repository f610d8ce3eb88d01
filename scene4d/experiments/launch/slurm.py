"""The Slurm launcher, through submitit. Slurm starts the ranks, one task each."""

import logging
import os
import shlex
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scene4d.experiments import console
from scene4d.experiments.config.composition import Job
from scene4d.experiments.launch import job as job_process
from scene4d.experiments.launch import run_directory
from scene4d.experiments.launch.run_directory import SLURM_DIRECTORY
from scene4d.experiments.specs.launcher import SlurmLauncherConfig
from scene4d.io.files import write_text
from scene4d.training.distributed import get_node_and_device_count, is_global_zero
from scene4d.utils import signals
from scene4d.utils.errors import UserError, import_extra
from scene4d.utils.secrets import redact_secrets

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 10


def run_jobs(jobs: Mapping[Path, Job], launcher: SlurmLauncherConfig) -> None:
    """Submit the jobs that are not already queued, and wait until all have left the queue."""
    if not shutil.which("sbatch"):
        raise UserError("launcher=slurm needs Slurm's sbatch on this machine.")
    queued_ids = _list_queued_ids()
    if queued_ids is None:
        raise UserError("Slurm's squeue does not respond.")
    submitted_ids = set()
    for directory, job in jobs.items():
        job_id = _read_job_id(directory)
        if job_id not in queued_ids:
            with signals.defer_stop():  # a job whose id is not recorded would be submitted twice
                job_id = _submit_job(directory.resolve(), job, launcher)
                write_text(_get_job_id_path(directory), job_id)
            signals.raise_if_stop_requested()
        submitted_ids.add(job_id)
        logger.info("Slurm job %s: %s", job_id, directory)
    while submitted_ids and ((queued_ids := _list_queued_ids()) is None or submitted_ids & queued_ids):
        time.sleep(_POLL_INTERVAL_S)


def is_queued(directory: Path) -> bool:
    """Return whether a pending or running Slurm job uses `directory`. A pending job holds no lock."""
    job_id = _read_job_id(directory)
    return bool(job_id and shutil.which("squeue") and job_id in (_list_queued_ids() or ()))


def run_task(directory: Path, max_requeues: int) -> None:
    """Run one rank. Shortly before the time limit the job saves and requeues itself; on pre-emption Slurm does."""
    time_limit_reached = threading.Event()

    def handle_time_limit(signal_number: int, frame: Any) -> None:
        time_limit_reached.set()
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signals.TIME_LIMIT_SIGNAL, handle_time_limit)
    with console.handle_user_errors(run_directory.read_config(directory)["verb"]):
        console.configure_logging()
        try:
            if not run_directory.is_finished(directory):
                job_process.run_job(directory)
        except UserError:
            restart_count = int(os.environ.get("SLURM_RESTART_COUNT", 0))
            if time_limit_reached.is_set() and is_global_zero() and restart_count < max_requeues:
                subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=False)
            raise


def _submit_job(directory: Path, job: Job, launcher: SlurmLauncherConfig) -> str:
    submitit = import_extra("submitit", "slurm")
    executor = submitit.SlurmExecutor(directory / SLURM_DIRECTORY)
    try:
        executor.update_parameters(**_make_executor_parameters(job, launcher))
        return executor.submit(run_task, directory, launcher.max_requeues).job_id
    except (submitit.core.utils.FailedJobError, ValueError) as error:
        raise UserError(f"Slurm refuses the job: {' '.join(str(error).split())}") from error


def _make_executor_parameters(job: Job, launcher: SlurmLauncherConfig) -> dict[str, Any]:
    node_count, device_count = get_node_and_device_count(job.config)
    is_on_cpu = "cpu" in (job.config.get("trainer", {}).get("accelerator"), job.config.get("device"))
    parameters = launcher.model_dump(exclude={"name", "max_requeues", "sbatch"})
    for name in ("nodes", "ntasks_per_node"):
        if name in parameters:
            raise UserError(f"launcher.{name} follows from trainer.num_nodes and trainer.devices. Leave it out.")
    parameters |= {"nodes": node_count, "ntasks_per_node": device_count}
    parameters.setdefault("job_name", "scene4d")
    parameters.setdefault("gpus_per_node", None if is_on_cpu else device_count)
    sbatch_options = parameters.get("additional_parameters", {}) | launcher.sbatch
    parameters["additional_parameters"] = {"requeue": True, **sbatch_options}

    # From Slurm 22.05, srun does not inherit --cpus-per-task from sbatch.
    cpu_count = sbatch_options.get("cpus-per-task", sbatch_options.get("cpus_per_task", launcher.cpus_per_task))
    if cpu_count:
        parameters["srun_args"] = [f"--cpus-per-task={cpu_count}", *parameters.get("srun_args", [])]
    exports = [f"export {name}={shlex.quote(value)}" for name, value in job_process.get_import_variables().items()]
    # The script is stored, so the shell reads a secret from the environment that sbatch exports.
    setup_lines = [redact_secrets(line).replace("${oc.env:", "${") for line in launcher.setup or []]
    parameters["setup"] = exports + setup_lines
    return {name: value for name, value in parameters.items() if value is not None}


def _get_job_id_path(directory: Path) -> Path:
    return directory / SLURM_DIRECTORY / "job_id"


def _read_job_id(directory: Path) -> str:
    path = _get_job_id_path(directory)
    return path.read_text(encoding="utf-8") if path.exists() else ""


def _list_queued_ids() -> set[str] | None:
    """Return the ids of the user's pending and running jobs, or None if the controller does not respond."""
    result = subprocess.run(["squeue", "--me", "--noheader", "--format=%i"], capture_output=True, text=True)
    return None if result.returncode else set(result.stdout.split())
