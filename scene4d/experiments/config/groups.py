"""The config files on disk: one per command, and one per option of each config group."""

from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from scene4d.experiments.config.overrides import is_literal_key
from scene4d.utils.errors import UserError

CONFIG_DIRECTORY = Path(str(files("scene4d"))) / "configs"
LAUNCH_GROUPS = ("launcher", "search")  # every command has them, and they are no part of a job's config

_OPTIONS_HELP = """Options:
  -m, --multirun           sweep over values such as seed=0,1,2, range(0,3) or interval(0.1,0.9)
  -c, --cfg job            print the config and exit; --resolve adds values from the environment, -p KEY selects a key
  --config-dir DIR         add your own configs and modules
  --log-level LEVEL        debug, info, warning or error
  --traceback              print the traceback of every error
  --accept-changed-inputs  keep the results in out= although an input file has changed"""


class ConfigGroups:
    """The built-in config groups, and those in the user's `--config-dir`."""

    def __init__(self, user_directory: Path | None = None) -> None:
        if user_directory and not user_directory.is_dir():
            raise UserError(f"The config directory {user_directory} does not exist.")
        self.user_directory = user_directory.resolve() if user_directory else None
        self.directories = [CONFIG_DIRECTORY, *filter(None, [self.user_directory])]

    def is_group(self, name: str) -> bool:
        """Return whether the override key `name` selects a config group option."""
        if not name or "." in name or name.startswith("/") or is_literal_key(name):
            return False
        return any(any((directory / name).glob("*.yaml")) for directory in self.directories)

    def list_options(self, group: str) -> list[str]:
        """Return the sorted option names of `group`, without the files whose name starts with `_`."""
        options = set()
        for directory in self.directories:
            for path in (directory / group).rglob("[!_.]*.yaml"):
                options.add(path.relative_to(directory / group).with_suffix("").as_posix())
        return sorted(options)

    def find_file(self, group: str, option: str) -> Path | None:
        """Return the file of one option. Hydra would silently prefer a built-in file to the user's, so that fails."""
        paths = [path for directory in self.directories if (path := directory / group / f"{option}.yaml").is_file()]
        if len({path.read_bytes() for path in paths}) > 1:
            raise UserError(f"{paths[1]} has the name of a built-in config, which hides it. Rename it.")
        return paths[0] if paths else None


@cache
def get_command_summaries() -> dict[str, str]:
    """Return the first comment line of each command's config, by command name."""
    names = sorted(path.stem for path in CONFIG_DIRECTORY.glob("*.yaml"))
    return {name: read_command_source(name).partition("\n")[0].lstrip("# ") for name in names}


def read_command_source(command: str) -> str:
    """Return the text of `configs/<command>.yaml`."""
    return (CONFIG_DIRECTORY / f"{command}.yaml").read_text(encoding="utf-8")


@cache
def get_default_options(command: str) -> dict[str, Any]:
    """Return the default option of each config group in the command's defaults list."""
    entries = yaml.safe_load(read_command_source(command)).get("defaults", [])
    return {group: option for entry in entries if isinstance(entry, dict) for group, option in entry.items()}


def format_help(command: str, user_directory: Path | None = None) -> str:
    """Return the text of `scene4d COMMAND --help`: the commented config, the config groups and the options."""
    groups = ConfigGroups(user_directory)
    group_lines = [
        f"  {group}: {', '.join(groups.list_options(group))}"
        for group in (*get_default_options(command), *LAUNCH_GROUPS)
    ]
    usage = f"usage: scene4d {command} [key=value ...] [OPTION ...]"
    return "\n".join([usage, "", read_command_source(command), "Config groups:", *group_lines, "", _OPTIONS_HELP])
