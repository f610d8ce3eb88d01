"""The base class by which a command declares its config, its inputs, its outputs and how it resumes."""

import copy
import glob
import importlib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field, PrivateAttr

from scene4d.io.provenance import flatten_config
from scene4d.utils.errors import UserError
from scene4d.utils.validation import Schema

Node = dict[str, Any]
"""A config node that `instantiate_target` builds. Its keys are validated against the signature of its `_target_`."""

UserPath = Annotated[Path, AfterValidator(Path.expanduser)]

CLIP_LIST_SUFFIX = ".txt"  # a `data.*split` with it names a file that lists clips

_PATH_NAMES = ("input", "out", "map", "checkpoint", "results", "root", "sweep", "run", "vlm")
_PATH_SUFFIXES = ("_file", "_dir", "_path", "_root")
_OUTPUT_PATH_NAMES = ("out", "windows_dir", "default_root_dir", "save_dir", "cache_dir", "log_dir")
_PRETRAINED_MODEL_NAMES = ("model", "dino", "sam", "encoder")  # a hub name or a directory
_FILES_IN_RUN_DIRECTORY = {"checkpoint": "checkpoints/last.ckpt", "map": "map.safetensors"}


class MissingKeyError(UserError):
    """A validator's error for a key that is required only in some configs. `--cfg job` prints the config anyway."""


class CommandConfig(Schema):
    """The validated config of a command. Fields declare types; defaults and descriptions are in `configs/`.

    A key pattern is a dotted key, which also matches every key below it. `*` matches one component.

    Attributes:
        RESUMABLE_KEYS: Patterns of the keys that do not affect the result, and so may change when a run resumes.
        RESUMABLE_INPUTS: Patterns of the inputs whose content may change while a run is unfinished, such as training
            data in which a corrupt image was replaced. The change is logged and recorded.
        DISPOSABLE_OUTPUTS: Outputs that can be deleted without making a finished run incomplete.
        ALWAYS_RERUNS: Whether the command is a cheap view of its inputs, which runs again in a finished directory.
        OUT_OF_MEMORY_ADVICE: The settings that need less memory, as a sentence for the error message.
    """

    RESUMABLE_KEYS: ClassVar[tuple[str, ...]] = ()
    RESUMABLE_INPUTS: ClassVar[tuple[str, ...]] = ()
    DISPOSABLE_OUTPUTS: ClassVar[tuple[str, ...]] = ()
    ALWAYS_RERUNS: ClassVar[bool] = False
    OUT_OF_MEMORY_ADVICE: ClassVar[str] = ""

    command: str = Field(alias="verb")
    _resolved: dict[str, Any] = PrivateAttr(default_factory=dict)
    _public: dict[str, Any] = PrivateAttr(default_factory=dict)

    def get_outputs(self) -> Iterable[str]:
        """Return the name or glob of every file and directory that the command may write directly in `out`."""
        return ()

    def get_inputs(self) -> dict[str, Path]:
        """Return the files and directories that the result depends on, by config key.

        The default is every path in the config that has an effect, including those of a user's own `_target_` classes.
        """
        inputs: dict[str, Path] = {}
        unused_keys = self.get_unused_keys()
        for key, value in flatten_config(self._resolved).items():
            name = key.rpartition(".")[2]
            is_input = (is_path_key(key) or name in _PRETRAINED_MODEL_NAMES) and name not in _OUTPUT_PATH_NAMES
            is_input |= name.endswith("split") and str(value).lower().endswith(CLIP_LIST_SUFFIX)
            if is_input and isinstance(value, str) and value and not matches_key(key, unused_keys):
                inputs |= _find_input_paths(key, value)
        return inputs

    def get_unused_keys(self) -> dict[str, str]:
        """Return the patterns of the keys that have no effect in this config, each with the condition.

        For example `{"slam": "with a driving dataset"}`. Setting such a key to other than its default is refused.
        """
        return {}

    def is_extension(self, key: str, old_value: Any, new_value: Any) -> bool:
        """Return whether this change of `key` continues the stored run, even a finished one, such as more steps."""
        return False

    @classmethod
    def migrate_config(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Convert the `config.yaml` of release 0.1.0 to the keys and values that mean the same today.

        Only keys that were moved, removed or given another meaning need it. `_target_` paths are already converted,
        and a key that `stored` lacks matches its default.
        """
        return stored

    def to_dict(self) -> dict[str, Any]:
        """Return the resolved config as composed. It may hold secrets, so never store or upload it."""
        return copy.deepcopy(self._resolved)

    def to_public_dict(self) -> dict[str, Any]:
        """Return the config with `${oc.env:NAME}` in place of each value from the environment, for storing."""
        return copy.deepcopy(self._public)


def get_config_class(command: str) -> type[CommandConfig]:
    """Return the class `<Command>Config` of the module `specs/<command>.py`."""
    module = importlib.import_module(f"{__package__}.{command}")
    return getattr(module, f"{command.capitalize()}Config")


def is_path_key(key: str) -> bool:
    """Return whether the dotted `key` names a file or directory."""
    return key.rpartition(".")[2] in _PATH_NAMES or key.endswith(_PATH_SUFFIXES)


def matches_key(key: str, patterns: Iterable[str]) -> bool:
    """Return whether the dotted `key` is, or lies below, one of `patterns`."""
    parts = key.split(".")
    for pattern in patterns:
        pattern_parts = pattern.split(".")
        pairs = zip(pattern_parts, parts, strict=False)
        if len(pattern_parts) <= len(parts) and all(expected in ("*", actual) for expected, actual in pairs):
            return True
    return False


def _find_input_paths(key: str, value: str) -> dict[str, Path]:
    path = Path(value).expanduser()
    if "{scene}" in value:  # stands for each scene of a benchmark
        pattern = glob.escape(str(path)).replace("{scene}", "*")
        return {f"{key}.{match}": Path(match) for match in sorted(glob.glob(pattern))}  # noqa: PTH207
    file_name = _FILES_IN_RUN_DIRECTORY.get(key.rpartition(".")[2])
    try:
        if file_name and ((path / file_name).is_file() or (path / "config.yaml").is_file()):
            return {key: path / file_name}
    except OSError:  # not a valid path, which the command reports
        return {}
    return {key: path}
