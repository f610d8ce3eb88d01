"""Reading the YAML files that users write, with the scalar rules of Hydra's own loader."""

from collections import Counter
from pathlib import Path
from typing import Any

import yaml
from omegaconf._utils import get_yaml_loader

from scene4d.io.files import wrap_read_errors
from scene4d.utils.errors import UserError


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte order mark."""
    with wrap_read_errors(path, "UTF-8 text"):
        return path.read_text(encoding="utf-8-sig")


def parse_yaml(text: str, source: object) -> Any:
    """Parse one document with OmegaConf's `SafeLoader`, which reads `1e-3` as a float. Duplicate keys are errors."""
    try:
        return yaml.load(text, Loader=_Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from error


class _Loader(get_yaml_loader()):  # type: ignore[misc]
    """OmegaConf's loader rejects a duplicate key only if it is a string."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
        if duplicates := [key for key, count in Counter(keys).items() if count > 1]:
            raise yaml.constructor.ConstructorError(None, None, f"found duplicate key {duplicates[0]}", node.start_mark)
        return super().construct_mapping(node, deep)
