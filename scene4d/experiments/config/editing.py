"""Applying value overrides to a composed config whose interpolations are not yet resolved."""

import re
from typing import Any

from scene4d.experiments.config.instantiate import Config
from scene4d.experiments.config.overrides import Override, is_literal_key
from scene4d.io.provenance import flatten_config
from scene4d.utils.errors import UserError, make_unknown_choice_error
from scene4d.utils.validation import validate_scalar


def apply_override(config: Config, override: Override) -> None:
    """Set, add or delete one key of `config` in place."""
    *parent_names, name = override.key.split(".")
    parent = config
    is_constructor_argument = False
    for parent_name in parent_names:
        if not isinstance(parent.get(parent_name), dict):
            if override.action != "add":
                raise _make_unknown_key_error(config, override.key)
            parent[parent_name] = {}
        parent = parent[parent_name]
        is_constructor_argument |= "_target_" in parent
    if name not in parent and override.action != "add":
        raise _make_unknown_key_error(config, override.key)

    current_value = parent.get(name)
    value = override.value
    if override.action == "delete":
        if value is not None and value != current_value:
            raise UserError(f"Cannot delete {override}: its value is {current_value!r}.")
        del parent[name]
    elif isinstance(value, dict) and isinstance(current_value, dict):
        action = override.action if current_value else "add"
        for child_name, child_value in value.items():
            apply_override(config, Override(f"{override.key}.{child_name}", child_value, action))
    elif is_literal_key(override.key) and isinstance(value, str):
        parent[name] = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # escaped, so that OmegaConf leaves it as typed
    else:
        if value is not None and not str(value).startswith("${"):
            value = _validate_replacement(override, current_value, is_constructor_argument)
        parent[name] = value


def _validate_replacement(override: Override, current_value: Any, is_constructor_argument: bool) -> Any:
    if isinstance(current_value, dict) and current_value:
        raise UserError(f"{override.key} holds several keys; set one of them as {override.key}.NAME=...")
    # The signature of a `_target_` is unknown until it is imported, so the type of the default stands in for it.
    if is_constructor_argument and isinstance(current_value, bool | int | float):
        expected_type = bool if isinstance(current_value, bool) else float
        return validate_scalar(expected_type, override.value, override.key)
    return override.value


def _make_unknown_key_error(config: Config, key: str) -> UserError:
    leaf_keys = flatten_config(config)
    known_keys = {leaf.rsplit(".", depth)[0] for leaf in leaf_keys for depth in range(leaf.count(".") + 1)}
    return make_unknown_choice_error("setting", key, known_keys)
