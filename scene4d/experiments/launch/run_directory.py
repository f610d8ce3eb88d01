"""The files that describe a run directory: its config, its provenance record and its `done` marker."""

import fnmatch
import hashlib
import itertools
import time
from collections.abc import Collection
from pathlib import Path

import yaml

from scene4d.experiments.config.environment import ENVIRONMENT_KEY, fingerprint_environment
from scene4d.experiments.config.groups import get_command_summaries
from scene4d.experiments.config.instantiate import Config
from scene4d.experiments.config.migration import migrate_config
from scene4d.experiments.specs.base import CommandConfig, matches_key
from scene4d.io.files import wrap_read_errors
from scene4d.io.provenance import (
    LOCK_FILE,
    PROVENANCE_FILE,
    Change,
    Provenance,
    fingerprint_path,
    get_hub_revision,
    read_provenance,
)
from scene4d.utils.errors import UserError

CONFIG_FILE = "config.yaml"
DONE_FILE = "done"
LOG_FILE = "job.log"
SLURM_DIRECTORY = "slurm"
SWEEP_FILE = "sweep.json"  # in a sweep directory, beside the run directories of its jobs
BOOKKEEPING_NAMES = (CONFIG_FILE, PROVENANCE_FILE, DONE_FILE, LOG_FILE, LOCK_FILE, SLURM_DIRECTORY, "wandb")
_SAFE_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml, where it is installed, is much faster

FingerprintCache = dict[Path, str | None]


def create_run_directory(command: str) -> Path:
    """Create and return a new `outputs/<command>/<time>`."""
    stem = Path("outputs", command, time.strftime("%Y-%m-%d_%H-%M-%S"))
    for attempt in itertools.count():
        directory = stem.with_name(f"{stem.name}_{attempt}") if attempt else stem
        try:
            directory.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return directory


def read_config(directory: Path) -> Config:
    """Read the public config of the run in `directory`, as it is stored."""
    path = directory / CONFIG_FILE
    with wrap_read_errors(path, "the config of a run"):
        config = yaml.load(path.read_text(encoding="utf-8"), Loader=_SAFE_LOADER)
    if not isinstance(config, dict) or config.get("verb") not in list(get_command_summaries()):
        raise UserError(f"{path} is not the config of a scene4d run. Choose another out=.")
    return config


def read_run_provenance(directory: Path) -> Provenance | None:
    """Return the record of the run in `directory`, or None if it holds no run.

    A run of release 0.1.0 has only its config, from which a record without fingerprints is made.
    """
    if provenance := read_provenance(directory):
        if provenance.settings.get("verb") not in list(get_command_summaries()):
            raise UserError(f"{directory / PROVENANCE_FILE} is not the record of a scene4d run. Choose another out=.")
        return provenance
    if not (directory / CONFIG_FILE).exists():
        return None
    config = read_config(directory)
    with wrap_read_errors(directory / CONFIG_FILE, "the config of a run"):
        provenance = make_provenance(migrate_config(config))
    return provenance.model_copy(update={"finished": (directory / DONE_FILE).is_file()})


def make_provenance(public_config: Config) -> Provenance:
    """Return the record of a config, without input fingerprints."""
    settings = {key: value for key, value in public_config.items() if key not in ("out", ENVIRONMENT_KEY)}
    if variable_fingerprints := fingerprint_environment(public_config):
        settings[ENVIRONMENT_KEY] = variable_fingerprints
    return Provenance.create(settings)


def find_setting_changes(stored: Provenance, current: Provenance, explicit_keys: Collection[str]) -> list[Change]:
    """Compare settings across releases: a key that `stored` lacks is a change only if the user has set it.

    Args:
        stored: The earlier record.
        current: The later record.
        explicit_keys: The keys and config groups of `current` that the user set to other than their default.
    """
    added_keys = [key for key in explicit_keys if not any(matches_key(name, [key]) for name in stored.settings)]
    return [
        change
        for change in stored.find_changes(current)
        if not change.is_input
        and (change.key in stored.settings or matches_key(change.key, added_keys))
        and (change.old_value not in (None, {}) or change.new_value not in (None, {}))
    ]


def fingerprint_inputs(config: CommandConfig, directory: Path, cache: FingerprintCache) -> dict[str, str]:
    """Fingerprint the inputs that exist. The run's own files are skipped, since `out` may lie within an input."""
    own_paths = [directory, *(directory / name for name in (*BOOKKEEPING_NAMES, *list_outputs(directory, config)))]
    fingerprints = {}
    for name, path in config.get_inputs().items():
        if path not in cache:
            # An input may be another run's directory, such as labels, whose record changes when it is opened again.
            input_records = [path / name for name in BOOKKEEPING_NAMES] if _is_run_directory(path) else []
            cache[path] = fingerprint_path(path, own_paths + input_records, with_times=True)
        if fingerprint := cache[path]:
            fingerprints[name] = fingerprint
    return fingerprints | get_hub_revisions(config)


def get_hub_revisions(config: CommandConfig) -> dict[str, str]:
    """Return the cached revision of each input that names a Hugging Face model, as `owner/name`."""
    names = {key: path for key, path in config.get_inputs().items() if len(path.parts) == 2 and not path.exists()}
    return {key: revision for key, path in names.items() if (revision := get_hub_revision(path.as_posix()))}


def _is_run_directory(path: Path) -> bool:
    return (path / CONFIG_FILE).is_file() and any((path / name).is_file() for name in (DONE_FILE, PROVENANCE_FILE))


def list_outputs(directory: Path, config: CommandConfig) -> list[str]:
    """Return the names in `directory` that the command may write."""
    patterns = list(config.get_outputs())
    # A case-insensitive file system maps a name in another case to the same file.
    existing_names = {pattern for pattern in patterns if (directory / pattern).exists()}
    names = [path.name for path in directory.iterdir()] if directory.is_dir() else []
    matching_names = {name for name in names for pattern in patterns if fnmatch.fnmatch(name, pattern)}
    return sorted((existing_names | matching_names) - set(BOOKKEEPING_NAMES))


def has_results(directory: Path, provenance: Provenance) -> bool:
    """Return whether the run has written any output. If it has not, a corrected command may reuse `directory`."""
    if provenance.outputs is None:
        paths = [path for path in directory.iterdir() if path.name not in BOOKKEEPING_NAMES]
    else:
        paths = [directory / name for name in provenance.outputs]
    has_files = any(path.is_file() or any(child.is_file() for child in path.rglob("*")) for path in paths)
    return has_files or provenance.finished


def is_finished(directory: Path) -> bool:
    """Return whether the run in `directory` has completed. A `done` file alone is not enough."""
    if not (directory / DONE_FILE).is_file():
        return False
    provenance = read_run_provenance(directory)
    return provenance is not None and provenance.finished


def compute_digest(text: str) -> str:
    """Return 12 hexadecimal digits of the SHA-256 of `text`."""
    return hashlib.sha256(text.encode()).hexdigest()[:12]
