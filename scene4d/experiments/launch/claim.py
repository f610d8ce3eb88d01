"""Deciding whether a job may start, resume or skip the run in a directory, and recording that decision."""

import logging
from dataclasses import dataclass
from pathlib import Path

from scene4d.experiments.config.composition import Job, format_yaml
from scene4d.experiments.launch import run_directory
from scene4d.experiments.launch.run_directory import CONFIG_FILE, DONE_FILE, SWEEP_FILE, FingerprintCache
from scene4d.experiments.specs.base import CommandConfig, matches_key
from scene4d.io.files import write_text
from scene4d.io.provenance import (
    LOCK_FILE,
    PROVENANCE_FILE,
    Change,
    Provenance,
    describe_changes,
    flatten_config,
    read_provenance,
    write_provenance,
)
from scene4d.utils.errors import UserError

logger = logging.getLogger(__name__)

_MTIME_TOLERANCE_S = 60  # copying a run together with its inputs changes the order of their times


@dataclass(frozen=True)
class Claim:
    """What a job needs to write in its directory before it starts.

    Attributes:
        provenance: The record to store.
        config_text: The `config.yaml` to store; None if the run is finished, which keeps its own.
        is_stored: Whether the directory already holds both.
        previous_provenance: The record in the directory when the claim was made.
    """

    directory: Path
    provenance: Provenance
    config_text: str | None
    is_stored: bool
    previous_provenance: Provenance | None

    @property
    def is_finished(self) -> bool:
        return self.config_text is None

    def write(self) -> None:
        """Store the claim. The caller holds the directory's lock."""
        if not self.is_finished:
            (self.directory / DONE_FILE).unlink(missing_ok=True)
        write_provenance(self.directory, self.provenance)
        if self.config_text is not None:
            write_text(self.directory / CONFIG_FILE, self.config_text)


def make_claim(directory: Path, job: Job, cache: FingerprintCache | None, accept_changed_inputs: bool = False) -> Claim:
    """Compare `job` with the run in `directory`. Nothing is written.

    Args:
        directory: The run directory, which need not exist.
        job: The job that is to run in it.
        cache: Fingerprints that were computed earlier in this command. None skips the comparison of inputs.
        accept_changed_inputs: Keep the stored results although an input has changed.

    Raises:
        UserError: The directory holds results of another config or other inputs, or a file that the run would
            overwrite but did not write.
    """
    job = job.replace_values(out=str(directory))
    config = job.command_config
    previous_provenance = read_provenance(directory)
    stored = run_directory.read_run_provenance(directory)
    _validate_markers(directory, stored)
    current = run_directory.make_provenance(job.public_config)
    is_finished = False
    if stored is None or not run_directory.has_results(directory, stored):
        provenance = current.model_copy(update={"outputs": ()})
        if stored is not None and stored.settings == current.settings:
            provenance = stored  # a running job has already added its fingerprints
    else:
        changes = find_result_changes(stored, job)
        refused_changes = [
            item for item in changes if not config.is_extension(item.key, item.old_value, item.new_value)
        ]
        if refused_changes and not (config.ALWAYS_RERUNS and stored.settings["verb"] == config.command):
            description = describe_changes(refused_changes)
            raise UserError(f"{directory} holds a run with another config ({description}). Choose another out=.")
        is_finished = not changes and not config.ALWAYS_RERUNS and _is_complete(directory, config, stored)
        provenance = stored
        if not is_finished:
            provenance = stored.model_copy(update={"settings": current.settings, "finished": False})
        if cache is not None:
            provenance = update_inputs(directory, config, provenance, cache, accept_changed_inputs)

    if not is_finished:
        validate_output_ownership(directory, config, stored)
    config_text = None if is_finished else format_yaml(job.public_config)
    config_path = directory / CONFIG_FILE
    has_config = is_finished or (config_path.is_file() and config_path.read_text(encoding="utf-8") == config_text)
    return Claim(
        directory, provenance, config_text, has_config and provenance == previous_provenance, previous_provenance
    )


def find_result_changes(stored: Provenance, job: Job) -> list[Change]:
    """Return the changes from `stored` to the job's config that can affect the result."""
    current = run_directory.make_provenance(job.public_config)
    resolved_values = flatten_config(job.config)
    return [
        change
        for change in run_directory.find_setting_changes(stored, current, job.explicit_keys)
        if not matches_key(change.key, job.command_config.RESUMABLE_KEYS)
        # Release 0.1.0 stored the values of environment variables instead of references to them.
        and (change.key not in resolved_values or resolved_values[change.key] != change.old_value)
    ]


def update_inputs(
    directory: Path, config: CommandConfig, stored: Provenance, cache: FingerprintCache, accept_changes: bool = False
) -> Provenance:
    """Return `stored` with the current fingerprints, or raise `UserError` if its results are of other inputs."""
    fingerprints = run_directory.fingerprint_inputs(config, directory, cache)
    updated = stored.model_copy(update={"inputs": stored.inputs | fingerprints})
    changes = stored.find_changes(updated)
    if stored.finished and not (directory / PROVENANCE_FILE).exists():
        changes = _find_inputs_newer_than_run(directory, config)
    tolerated_inputs = () if stored.finished else config.RESUMABLE_INPUTS
    refused_changes = [change for change in changes if not matches_key(change.key, tolerated_inputs)]
    if refused_changes and not accept_changes:
        raise UserError(
            f"{directory} holds results of other inputs ({describe_changes(refused_changes)}). Choose another out=, "
            "or add --accept-changed-inputs if the change does not affect them."
        )
    accepted_changes = (*stored.accepted_changes, *(change.key for change in changes))
    return updated.model_copy(update={"accepted_changes": accepted_changes})


def log_accepted_changes(directory: Path, stored: Provenance | None, current: Provenance) -> None:
    """Warn of each input change that `current` has accepted since `stored`."""
    for name in current.accepted_changes[len(stored.accepted_changes) if stored else 0 :]:
        logger.warning("%s has changed since the run in %s began. Its results so far are kept.", name, directory)


def validate_output_ownership(directory: Path, config: CommandConfig, stored: Provenance | None) -> None:
    """Raise `UserError` if `directory` holds a file that the command may write, and that the stored run has not."""
    own_names = () if stored is None else stored.outputs
    if own_names is None:  # a running or killed job has not listed its outputs
        return
    for name in run_directory.list_outputs(directory, config):
        if name not in own_names:
            raise make_foreign_file_error(directory, name)


def _validate_markers(directory: Path, stored: Provenance | None) -> None:
    if directory.exists() and not directory.is_dir():
        raise UserError(f"out={directory} is a file, not a directory. Choose another out=.")
    if (directory / SWEEP_FILE).exists():
        raise UserError(f"{directory} holds a sweep ({SWEEP_FILE}). Choose another out=.")
    done_path = directory / DONE_FILE
    if (done_path.exists() or done_path.is_symlink()) and not (stored and stored.finished):
        raise make_foreign_file_error(directory, DONE_FILE)
    lock_path = directory / LOCK_FILE
    if stored is None and lock_path.exists() and lock_path.stat().st_size:  # locking would truncate it
        raise make_foreign_file_error(directory, LOCK_FILE)


def make_foreign_file_error(directory: Path, name: str) -> UserError:
    """Return the error for a file that a run would overwrite although it did not write it."""
    return UserError(f"{directory} already holds {name}, which this run did not write. Choose another out=.")


def _is_complete(directory: Path, config: CommandConfig, stored: Provenance) -> bool:
    """Return whether the run has finished, and still has the outputs that it wrote."""
    required_names = [
        name
        for name in stored.outputs or ()
        if not any(Path(name).match(pattern) for pattern in config.DISPOSABLE_OUTPUTS)
    ]
    return stored.finished and all((directory / name).exists() for name in (DONE_FILE, *required_names))


def _find_inputs_newer_than_run(directory: Path, config: CommandConfig) -> list[Change]:
    """Release 0.1.0 stored no fingerprints, so a replaced checkpoint or map shows only in its modification time."""
    latest_time = (directory / DONE_FILE).stat().st_mtime + _MTIME_TOLERANCE_S
    return [
        Change(name, None, None, is_input=True)
        for name, path in config.get_inputs().items()
        if path.is_file() and path.stat().st_mtime > latest_time
    ]
