"""One job, run from the `config.yaml` in its directory: `python -m scene4d.experiments.launch.job DIRECTORY`.

Lightning starts further ranks by replaying the command line. Replaying this one can start only the same job.
"""

import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from scene4d.experiments import console
from scene4d.experiments.config.environment import restore_environment_values
from scene4d.experiments.config.validation import make_command_config
from scene4d.experiments.launch import run_directory
from scene4d.experiments.launch.claim import log_accepted_changes, update_inputs, validate_output_ownership
from scene4d.experiments.launch.run_directory import CONFIG_FILE, DONE_FILE
from scene4d.experiments.launch.wandb_run import open_wandb_run
from scene4d.experiments.specs.base import CommandConfig
from scene4d.io.provenance import Provenance, lock_directory, read_provenance, write_provenance
from scene4d.report.problems import collect_warnings
from scene4d.training.distributed import is_global_zero
from scene4d.utils import signals
from scene4d.utils.allocator import retain_freed_memory
from scene4d.utils.errors import UserError


def get_job_arguments(directory: Path) -> list[str]:
    """Return the command line of the process that runs the job in `directory`."""
    return [sys.executable, "-m", __spec__.name, str(directory), _compute_config_digest(directory)]


def get_import_variables() -> dict[str, str]:
    """Return the environment variables with which a job's processes import the same modules as this one.

    `python -m` puts the working directory first on the import path, where a user's `filelock.py` would shadow the
    package. PYTHONSAFEPATH prevents that, also in the ranks that Lightning starts.
    """
    working_directory = str(Path.cwd())
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    if {"", working_directory} & set(sys.path) and working_directory not in paths:
        paths.append(working_directory)
    return {"PYTHONSAFEPATH": "1"} | ({"PYTHONPATH": os.pathsep.join(paths)} if paths else {})


def load_command_config(directory: Path) -> CommandConfig:
    """Read and validate the config of the job in `directory`."""
    public_config = run_directory.read_config(directory)
    return make_command_config(restore_environment_values(public_config), public_config, directory / CONFIG_FILE)


def run_command(config: CommandConfig, output_directory: Path) -> None:
    """Import the command's module and call its `run` function."""
    retain_freed_memory()
    with collect_warnings():
        _import_command(config.command).run(config, output_directory)


def run_job(directory: Path, config_digest: str | None = None) -> None:
    """Run this rank of the job in `directory`. The global rank 0 holds the lock and records the outcome.

    Args:
        directory: A run directory in which a `Claim` has been stored.
        config_digest: The digest of `config.yaml` when the job was launched.
    """
    if not is_global_zero():
        # Rank 0 reports a stop. If this rank failed, the launcher would kill rank 0 before it has closed its logs.
        with signals.handle_stop_signals(), suppress(signals.RunStopped, KeyboardInterrupt):
            run_command(load_command_config(directory), directory)
        return
    try:
        with lock_directory(directory), signals.handle_stop_signals():
            if config_digest not in (None, _compute_config_digest(directory)):
                raise UserError(f"Another command has replaced {directory / CONFIG_FILE}. Choose another out=.")
            config = load_command_config(directory)
            with _record_run(directory, config), open_wandb_run(config, directory):
                run_command(config, directory)
    except signals.RunStopped as stop:
        reason = f"{stop} " if stop.args else ""
        raise UserError(f"Stopped before the end. {reason}The same command with out={directory} resumes.") from None


@contextmanager
def _record_run(directory: Path, config: CommandConfig) -> Iterator[None]:
    """Record the inputs before the block, and the outputs after it. `done` is written only if the block succeeds."""
    provenance = _check_provenance(directory, config)
    (directory / DONE_FILE).unlink(missing_ok=True)
    write_provenance(directory, provenance.model_copy(update={"outputs": None, "finished": False}))

    def record_outputs(is_finished: bool) -> None:
        outputs = tuple(run_directory.list_outputs(directory, config))
        inputs = provenance.inputs | run_directory.get_hub_revisions(config)  # the run may have downloaded them
        with signals.defer_stop():
            update = {"inputs": inputs, "outputs": outputs, "finished": is_finished}
            write_provenance(directory, provenance.model_copy(update=update))
            if is_finished:
                (directory / DONE_FILE).touch()

    try:
        yield
    except BaseException:
        with suppress(OSError):  # the job's own error, such as a full disk, is the one to report
            record_outputs(is_finished=False)
        raise
    record_outputs(is_finished=True)


def _check_provenance(directory: Path, config: CommandConfig) -> Provenance:
    """Return the record with current fingerprints. A queued or requeued job starts long after its launcher's check."""
    current = run_directory.make_provenance(config.to_public_dict())
    stored = read_provenance(directory) or current
    validate_output_ownership(directory, config, stored)
    if not run_directory.has_results(directory, stored):
        return current.model_copy(update={"inputs": run_directory.fingerprint_inputs(config, directory, {})})
    stored.check_unchanged(current, f"The results in {directory} were", "Run the scene4d command again.")
    provenance = update_inputs(directory, config, stored, {})
    log_accepted_changes(directory, stored, provenance)
    return provenance


def _import_command(command: str) -> ModuleType:
    """Import a command's module.

    Torch and its relatives create about a million objects that live until the process ends. The garbage collector would
    scan them several times during the import, and again at each full collection and at exit.
    """
    name = f"scene4d.experiments.commands.{command}"
    if "torch" in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _compute_config_digest(directory: Path) -> str:
    return run_directory.compute_digest((directory / CONFIG_FILE).read_text(encoding="utf-8"))


def main() -> None:
    """Run the job that `get_job_arguments` describes."""
    directory = Path(sys.argv[1])
    with console.handle_user_errors():
        console.configure_logging()
        command = run_directory.read_config(directory)["verb"]
    with console.handle_user_errors(command):
        run_job(directory, *sys.argv[2:3])


if __name__ == "__main__":
    main()
