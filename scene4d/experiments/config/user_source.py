"""The Hydra config source for `--config-dir`.

Hydra honours `# @package` only on a file's first line, and without it puts a recipe's keys under `experiment`,
where nothing reads them. This source finds the directive in any comment line, and makes recipes global by default.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from scene4d.experiments.config.instantiate import Config
from scene4d.experiments.config.yaml_files import parse_yaml, read_text
from scene4d.utils.errors import UserError

_PACKAGE_DIRECTIVE = re.compile(r"^(?:---)?[ \t]*#[ \t]*@package[ \t]+([\w./]+)", re.MULTILINE)


@dataclass(frozen=True)
class UserFile:
    """A file of the user's that a composition loaded. `package` is None where it follows from the config group."""

    path: Path
    package: str | None
    content: Config


class UserConfigSource(FileConfigSource):
    """Loads `scene4d-user://DIRECTORY` entries of Hydra's search path."""

    loaded_files: ClassVar[dict[Path, UserFile]] = {}

    @staticmethod
    def scheme() -> str:
        return "scene4d-user"

    def load_config(self, config_path: str) -> ConfigResult:
        relative_path = self._normalize_file_name(config_path)
        path = Path(self.path, relative_path)
        text = read_text(path)
        content: Any = parse_yaml(text, path)
        if not isinstance(content, dict | None):
            raise UserError(f"{path} must be a mapping of keys to values, got {content!r:.60}.")
        content = content or {}
        directive = _PACKAGE_DIRECTIVE.search(text)
        is_recipe = relative_path.startswith("experiment/")
        if is_recipe and not text.strip():
            raise UserError(f"The recipe {path} is empty.")
        default_package = "_global_" if is_recipe else None
        package = directive[1] if directive else default_package
        if package == "_global_" and "hydra" in content:
            raise UserError(f"{path}: the key 'hydra' has no effect. Use out=, -m, launcher= and search= instead.")
        self.loaded_files[path] = UserFile(path, package, content)
        source_path = f"{self.scheme()}://{self.path}"
        return ConfigResult(self.provider, source_path, OmegaConf.create(content), {"package": package})


@contextmanager
def record_user_files() -> Iterator[list[UserFile]]:
    """Register the source, and yield a list that holds the files loaded within the block once it has ended."""
    Plugins.instance().register(UserConfigSource)
    UserConfigSource.loaded_files.clear()
    user_files: list[UserFile] = []
    yield user_files
    user_files.extend(UserConfigSource.loaded_files.values())
