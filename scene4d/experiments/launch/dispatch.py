"""Launching one job, or each job of a sweep."""

import os
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from scene4d.experiments import tables
from scene4d.experiments.config.composition import Job, format_yaml
from scene4d.experiments.launch import job as job_process
from scene4d.experiments.launch import local, run_directory, slurm, sweep_record
from scene4d.experiments.launch.claim import Claim, find_result_changes, log_accepted_changes, make_claim
from scene4d.experiments.launch.run_directory import SWEEP_FILE, FingerprintCache
from scene4d.experiments.specs.launcher import LocalLauncherConfig
from scene4d.io.provenance import lock_directory, read_provenance
from scene4d.training import distributed
from scene4d.utils.errors import UserError

_CLAIM_TIMEOUT_S = 1800  # as for torch.distributed's rendezvous
_CLAIM_POLL_INTERVAL_S = 0.1
_MAX_JOB_NAME_LENGTH = 100


def launch_job(job: Job, accept_changed_inputs: bool = False) -> None:
    """Run a single job to its end: in this process if it has one local rank, else through its launcher."""
    distributed.validate_launched_processes(job.config)
    runs_here = isinstance(job.launcher, LocalLauncherConfig) and not job.launcher.gpus
    if "out" not in job.config:
        if not runs_here:
            raise UserError(f"launcher has no effect on scene4d {job.spec.command}, which has no run directory.")
        job_process.run_command(job.command_config, Path())
        return
    output_path = job.config["out"]
    directory = Path(output_path).expanduser() if output_path else run_directory.create_run_directory(job.spec.command)
    if distributed.is_global_zero():
        claim = make_claims({directory: job}, accept_changed_inputs)[0]
        store_claim(claim, job, accept_changed_inputs)
    else:
        claim = _wait_for_claim(directory, job)

    if claim.is_finished:
        print(f"{directory} holds this run, finished. To run it again, choose another out=.")
    elif not runs_here:
        if not run_unfinished_jobs({directory: job}):
            raise UserError(f"The job in {directory} did not finish.")
    elif "trainer" not in job.config or job.config["trainer"].get("devices") == 1:
        job_process.run_job(directory, run_directory.compute_digest(claim.config_text or ""))
    else:
        arguments = job_process.get_job_arguments(directory)
        sys.stdout.flush()
        os.execve(arguments[0], arguments, os.environ | job_process.get_import_variables())


def launch_sweep(jobs: list[Job], accept_changed_inputs: bool = False) -> int:
    """Run each unfinished job in its own process, print the outcome, and return the exit status."""
    last_job = jobs[-1]
    if "out" not in last_job.config:
        for job in jobs:
            launch_job(job)
        return 0
    validate_sweep(jobs)
    table = last_job.spec.table
    root = _get_sweep_directory(jobs)
    training_jobs = {root / "model": jobs[0]} if jobs[0].spec.trains_checkpoint else {}
    row_jobs = {root / _get_job_name(job): job for job in jobs if not job.spec.trains_checkpoint}
    if training_jobs:
        row_jobs = {path: job.replace_values(checkpoint=str(root / "model")) for path, job in row_jobs.items()}
    all_jobs = training_jobs | row_jobs

    sweep_record.validate_sweep_directory(root, table)
    claims = make_claims(all_jobs, accept_changed_inputs)
    for claim in claims:
        store_claim(claim, all_jobs[claim.directory], accept_changed_inputs)
    with lock_directory(root, wait=True):  # other commands may be adding rows to the same sweep
        sweep_record.record_jobs(root, row_jobs)
    if finished_count := sum(claim.is_finished for claim in claims):
        print(f"{finished_count} of {len(all_jobs)} jobs finished earlier.", flush=True)

    if run_unfinished_jobs(training_jobs):
        run_unfinished_jobs(row_jobs)
    if table:
        with lock_directory(root, wait=True):
            print(tables.write_tables(root, root)["markdown"])
    return print_outcome(root, list(all_jobs))


def validate_sweep(jobs: list[Job]) -> None:
    """Raise `UserError` unless this process can launch all of `jobs` into one sweep directory."""
    if distributed.get_launched_process_count() > 1:
        raise UserError("Under torchrun or srun every rank would run the whole sweep. Use -m with launcher=slurm.")
    last_job = jobs[-1]
    if any(job.launcher != last_job.launcher for job in jobs):
        raise UserError("A sweep has one launcher; its settings cannot be swept.")
    if any(job.config["out"] != last_job.config["out"] for job in jobs if not job.spec.trains_checkpoint):
        raise UserError("A sweep has one out=, in which each job gets a directory; it cannot depend on a swept key.")


def make_claims(jobs: Mapping[Path, Job], accept_changed_inputs: bool) -> list[Claim]:
    """Check every job against its directory and its launcher, so that a refusal comes before any write."""
    cache: FingerprintCache = {}
    claims = []
    for directory, job in jobs.items():
        if isinstance(job.launcher, LocalLauncherConfig):
            local.get_concurrency(job, job.launcher)
        claim = make_claim(directory, job, cache, accept_changed_inputs)
        if not (claim.is_stored or claim.is_finished) and slurm.is_queued(directory):
            raise UserError(f"A queued Slurm job uses {directory}. Cancel it with scancel, or choose another out=.")
        claims.append(claim)
    return claims


def store_claim(claim: Claim, job: Job, accept_changed_inputs: bool) -> None:
    """Write `claim` under the directory's lock, unless the directory already holds it."""
    if claim.is_stored or (claim.is_finished and not os.access(claim.directory, os.W_OK)):
        return
    with lock_directory(claim.directory):
        stored = read_provenance(claim.directory)
        if stored != claim.previous_provenance:  # another process has run here since the claim was made
            claim = make_claim(claim.directory, job, {}, accept_changed_inputs)
        claim.write()
        log_accepted_changes(claim.directory, stored, claim.provenance)


def run_unfinished_jobs(jobs: Mapping[Path, Job]) -> bool:
    """Run the unfinished jobs through their launcher, and return whether every job has then finished."""
    unfinished_jobs = {path: job for path, job in jobs.items() if not run_directory.is_finished(path)}
    if not unfinished_jobs:
        return True
    launcher = next(iter(jobs.values())).launcher
    if isinstance(launcher, LocalLauncherConfig):
        local.run_jobs(unfinished_jobs, launcher)
    else:
        slurm.run_jobs(unfinished_jobs, launcher)
    return all(map(run_directory.is_finished, jobs))


def print_outcome(root: Path, directories: list[Path]) -> int:
    """Print how many of the jobs in `directories` have finished and which have not, and return the exit status."""
    failed_directories = [directory for directory in directories if not run_directory.is_finished(directory)]
    print(f"{len(directories) - len(failed_directories)} of {len(directories)} jobs finished in {root}")
    for directory in failed_directories:
        print(f"failed: {directory}")
    return int(bool(failed_directories))


def _wait_for_claim(directory: Path, job: Job) -> Claim:
    """On a rank that torchrun or srun started, wait until the global rank 0 has stored the claim."""
    deadline = time.monotonic() + _CLAIM_TIMEOUT_S
    while not ((claim := make_claim(directory, job, cache=None)).is_stored or claim.is_finished):
        if time.monotonic() > deadline:
            raise UserError(f"Rank 0 has not written the config to {directory}. It must be on a shared file system.")
        time.sleep(_CLAIM_POLL_INTERVAL_S)
    return claim


def _get_sweep_directory(jobs: list[Job]) -> Path:
    """Without `out=`, the same sweep finds the same directory, so that running it again completes it."""
    config = jobs[-1].config
    table = jobs[-1].spec.table
    if config["out"]:
        return Path(config["out"]).expanduser()
    if table:
        return Path("outputs", table.name if table.scale == "paper" else f"{table.name}_{table.scale}")
    records = [run_directory.make_provenance(job.public_config).settings for job in jobs]
    directory = Path("outputs", config["verb"], f"sweep_{run_directory.compute_digest(format_yaml(records))}")
    if not directory.exists():
        # The digest also changes with the release, and with keys that may change on resuming.
        for path in sorted(directory.parent.glob(f"sweep_*/{SWEEP_FILE}")):
            with suppress(UserError):
                if _holds_jobs(path.parent, jobs):
                    return path.parent
    return directory


def _holds_jobs(root: Path, jobs: list[Job]) -> bool:
    if set(sweep_record.read_sweep_record(root).jobs) != set(map(_get_job_name, jobs)):
        return False
    for job in jobs:
        stored = run_directory.read_run_provenance(root / _get_job_name(job))
        if stored is None or find_result_changes(stored, job):
            return False
    return True


def _get_job_name(job: Job) -> str:
    """Return the name of the job's directory: its row and swept overrides, with a digest if they had to be altered."""
    name = ",".join(filter(None, [job.spec.row, *map(str, job.swept_overrides)])) or "job"
    safe_name = re.sub(r"[^\w=,.+-]|^\.", "_", name)[:_MAX_JOB_NAME_LENGTH]
    return safe_name if safe_name == name else f"{safe_name}_{run_directory.compute_digest(name)}"
