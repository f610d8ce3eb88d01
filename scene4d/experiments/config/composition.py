"""From a command and its overrides to resolved, validated job configs."""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from scene4d.experiments.config.editing import apply_override
from scene4d.experiments.config.environment import list_environment_variables, resolve_config
from scene4d.experiments.config.groups import CONFIG_DIRECTORY, LAUNCH_GROUPS, ConfigGroups, get_default_options
from scene4d.experiments.config.instantiate import Config
from scene4d.experiments.config.overrides import Override, Sweep, expand_grid, get_override_key, parse_override
from scene4d.experiments.config.recipes import JobSpec, make_job_specs
from scene4d.experiments.config.user_source import UserConfigSource, UserFile, record_user_files
from scene4d.experiments.config.validation import make_command_config, validate_config
from scene4d.experiments.specs.base import CommandConfig, get_config_class, matches_key
from scene4d.experiments.specs.launcher import LauncherConfig, SearchConfig
from scene4d.io.provenance import flatten_config
from scene4d.utils.errors import UserError, make_unknown_choice_error
from scene4d.utils.validation import validate_data

_Compositions = dict[tuple[str, ...], tuple[Config, list[UserFile]]]

_built_in_compositions: _Compositions = {}  # unlike the user's files, the package's do not change within a process


@dataclass
class Job:
    """One composed job.

    Attributes:
        config: The resolved config. It may hold secrets.
        public_config: The config to store, with references in place of the values from the environment.
        swept_overrides: What distinguishes the job from the others of its sweep.
        explicit_keys: The keys and config groups that the user set to other than their default.
        launcher: Kept out of the config, so that a run can resume under another launcher.
        search: The hyperparameter search that the job is a trial of.
        spec: The command line, or the table row, that the job was composed from.
    """

    config: Config
    public_config: Config
    swept_overrides: list[Override]
    explicit_keys: list[str]
    launcher: LauncherConfig
    search: SearchConfig | None
    spec: JobSpec

    @cached_property
    def command_config(self) -> CommandConfig:
        """The typed config that the command's `run` function takes."""
        return make_command_config(self.config, self.public_config)

    def replace_values(self, **values: Any) -> "Job":
        """Return a copy with other values for some top-level keys."""
        return replace(self, config=self.config | values, public_config=self.public_config | values)


class JobComposer:
    """Composes the jobs of one command line.

    Hydra composes the config groups. Value overrides are then applied to the result, so that the jobs of a sweep
    share one composition.
    """

    def __init__(
        self, command: str, overrides: Sequence[str], multirun: bool = False, config_dir: Path | None = None
    ) -> None:
        self._groups = ConfigGroups(config_dir)
        self._multirun = multirun
        self._user_compositions: _Compositions = {}
        self.specs = make_job_specs(command, overrides, self._groups)
        self.is_table = self.specs[-1].table is not None
        self.sweeps = [item for item in self._parse_overrides(self.specs[-1]) if isinstance(item, Sweep)]
        has_interval = any(sweep.kind == "interval" for sweep in self.sweeps)
        self.is_search = has_interval or any(matches_key(get_override_key(text), ["search"]) for text in overrides)
        if self.is_search and self.is_table:
            raise UserError("A table recipe cannot be combined with search= or interval(...).")
        if self.is_search and not self.sweeps:
            raise UserError("search= needs -m and an override to sample, such as 'KEY=interval(0.1,0.9)'.")

    def compose_jobs(self, complete: bool = True) -> list[Job]:
        """Return the one job, or each job of the grid. A search gives one job, at the first value of each sweep.

        Args:
            complete: Whether a required key without a value is an error.
        """
        if self.is_search:
            return [self.compose_trial([sweep.values[0] for sweep in self.sweeps], complete)]
        return [
            self._compose_job(spec, overrides, complete)
            for spec in self.specs
            for overrides in expand_grid(self._parse_overrides(spec))
        ]

    def compose_trial(self, values: Sequence[Any], complete: bool = True) -> Job:
        """Return the job in which each of `self.sweeps` takes the corresponding item of `values`."""
        remaining_values = iter(values)
        overrides = [
            item.make_override(next(remaining_values)) if isinstance(item, Sweep) else item
            for item in self._parse_overrides(self.specs[0])
        ]
        return self._compose_job(self.specs[0], overrides, complete)

    def _parse_overrides(self, spec: JobSpec) -> list[Override | Sweep]:
        return [parse_override(text, self._multirun, self._groups.list_options) for text in spec.overrides]

    def _compose_job(self, spec: JobSpec, overrides: list[Override], complete: bool) -> Job:
        group_overrides = {item.key: item for item in overrides if self._is_group_override(item)}  # the last one wins
        with _convert_composition_errors():
            base_config, user_files = self._compose_groups(spec, group_overrides)
            unresolved = copy.deepcopy(base_config)
            for override in overrides:
                if not self._is_group_override(override):
                    apply_override(unresolved, override)
            if "verb" in unresolved:
                raise UserError("verb is the name of the command, and cannot be set.")
            resolved, public = resolve_config(unresolved)
            explicit_keys = self._find_explicit_keys(spec, group_overrides, base_config, unresolved, user_files)

        launcher = validate_data(LauncherConfig, resolved.get("launcher"), prefix="launcher")
        search = validate_data(SearchConfig | None, resolved.get("search"), prefix="search")
        if search and not self.is_search:
            raise UserError("A recipe's search settings take effect only with search= on the command line.")
        dropped_keys = {*LAUNCH_GROUPS, *_find_variables(spec.command, unresolved)}
        config = {"verb": spec.command} | {key: value for key, value in resolved.items() if key not in dropped_keys}
        public = {"verb": spec.command} | {key: value for key, value in public.items() if key not in dropped_keys}
        public = list_environment_variables(config, public)
        explicit_keys = [key for key in explicit_keys if not matches_key(key, dropped_keys)]
        validate_config(config, public, explicit_keys, complete)
        swept_overrides = [override for override in overrides if override.is_swept]
        return Job(config, public, swept_overrides, explicit_keys, launcher, search, spec)

    def _is_group_override(self, override: Override) -> bool:
        return self._groups.is_group(override.key.partition("@")[0]) and not isinstance(override.value, dict)

    def _compose_groups(self, spec: JobSpec, group_overrides: dict[str, Override]) -> tuple[Config, list[UserFile]]:
        arguments = {"search": "search=random"} if self.is_search else {}
        arguments |= {key: self._format_group_override(spec.command, item) for key, item in group_overrides.items()}
        config, user_files = self._compose_with_hydra(spec.command, *arguments.values())
        if spec.replaced_keys:
            arguments.pop("experiment", None)
            config_without_recipe, _ = self._compose_with_hydra(spec.command, *arguments.values())
            config = config | {key: config_without_recipe[key] for key in spec.replaced_keys}
        return config, user_files

    def _format_group_override(self, command: str, override: Override) -> str:
        """Validate the selected options, and return the override in Hydra's grammar, or "" if it changes nothing."""
        group = override.key.partition("@")[0]
        is_disabled = override.action == "delete" or override.value is None
        is_list = isinstance(override.value, list) and group not in LAUNCH_GROUPS
        options = self._groups.list_options(group)
        if is_disabled and group in LAUNCH_GROUPS:
            raise make_unknown_choice_error(group, "null", options)
        if is_disabled:
            has_option = "@" in override.key or get_default_options(command).get(group)
            return f"~{override.key}" if has_option else ""
        selected = [str(option) for option in (override.value if is_list else [override.value])]
        for option in selected:
            if option not in options:
                raise make_unknown_choice_error(group, option, options)
            self._groups.find_file(group, option)
        quoted = [QuotedString(option, Quote.single).with_quotes() for option in selected]
        value = f"[{','.join(quoted)}]" if is_list else quoted[0]
        if override.key in (*get_default_options(command), *LAUNCH_GROUPS, "experiment") or "@" in override.key:
            return f"{override.key}={value}"
        if override.action != "add":
            raise UserError(f"scene4d {command} has no config group '{group}'.")
        return f"+{override.key}={value}"

    def _compose_with_hydra(self, command: str, *arguments: str) -> tuple[Config, list[UserFile]]:
        """Return the unresolved config for these group overrides, and the user's files that it was made from."""
        user_directory = self._groups.user_directory
        compositions = self._user_compositions if user_directory else _built_in_compositions
        cache_key = (command, *filter(None, arguments))
        if cache_key not in compositions:
            compositions[cache_key] = _run_hydra(command, list(cache_key[1:]), user_directory)
        return compositions[cache_key]

    def _find_explicit_keys(
        self,
        spec: JobSpec,
        group_overrides: dict[str, Override],
        base_config: Config,
        config: Config,
        user_files: list[UserFile],
    ) -> list[str]:
        default_options = get_default_options(spec.command)
        keys = {key for key, override in group_overrides.items() if override.value != default_options.get(key)}
        base_values = flatten_config(base_config)
        values = flatten_config(config)
        keys |= {key for key in base_values | values if base_values.get(key) != values.get(key)}
        for user_file in user_files:
            if user_file.package == "_global_":
                default_values = flatten_config(self._compose_with_hydra(spec.command)[0])
                file_keys = flatten_config(user_file.content).keys() & values.keys()
                keys |= {key for key in file_keys if values[key] != default_values.get(key)}
        return sorted(keys)


def compose_jobs(
    command: str,
    overrides: Sequence[str],
    multirun: bool = False,
    config_dir: Path | None = None,
    complete: bool = True,
) -> list[Job]:
    """Compose the jobs of a command line. See `JobComposer.compose_jobs`."""
    return JobComposer(command, overrides, multirun, config_dir).compose_jobs(complete)


def format_yaml(config: Any) -> str:
    """Return `config` as the text of a `config.yaml`."""
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def _run_hydra(command: str, arguments: list[str], user_directory: Path | None) -> tuple[Config, list[UserFile]]:
    if user_directory:
        url = QuotedString(f"{UserConfigSource.scheme()}://{user_directory}", Quote.single)
        arguments = [f"hydra.searchpath=[{url.with_quotes()}]", *arguments]
    with record_user_files() as user_files, initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        config: Any = OmegaConf.to_container(compose(_register_primary_config(command), arguments))
    return config, user_files


def _register_primary_config(command: str) -> str:
    """Register a config that adds the groups that every command has to the command's own, and return its name."""
    defaults: list[Any] = [{"launcher": "local"}, {"search": None}, command]
    if "experiment" not in get_default_options(command):
        defaults.append({"experiment": None})
    name = f"_scene4d_{command}"
    ConfigStore.instance().store(name, {"defaults": [*defaults, "_self_"]})
    return name


def _find_variables(command: str, unresolved: Config) -> set[str]:
    """Return the user's own top-level keys that take effect through an interpolation, such as `${base_rate}`."""
    referenced_names = set(re.findall(r"\$\{\.*(\w+)[.\[}]", repr(unresolved)))
    return {name for name in referenced_names if not get_config_class(command).has_key(name)}


@contextmanager
def _convert_composition_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        raise UserError(f"The config {error.missing_cfg_file} does not exist.") from error
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise UserError(str(error).strip().partition("\n")[0]) from error
