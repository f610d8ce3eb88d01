"""Validating a resolved config against its command's `CommandConfig`."""

import copy
from collections.abc import Collection
from contextlib import suppress

from omegaconf import MISSING
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from scene4d.experiments.config.instantiate import Config
from scene4d.experiments.specs.base import CommandConfig, MissingKeyError, get_config_class, matches_key
from scene4d.io.provenance import flatten_config
from scene4d.utils.errors import UserError
from scene4d.utils.validation import find_error_location, make_validation_error


def make_command_config(resolved: Config, public: Config, source: object = None) -> CommandConfig:
    """Validate `resolved`. A key that was deleted with `~key` counts as null.

    Args:
        resolved: The config, with the command's name under `verb`.
        public: The same config with references in place of the values from the environment.
        source: The file that the config was read from, for error messages.
    """
    config_class = get_config_class(resolved["verb"])
    try:
        command_config = config_class.model_validate(resolved)
    except ValidationError as error:
        errors = error.errors()
        completed = _set_absent_keys_to_null(resolved, errors)
        try:
            command_config = config_class.model_validate(completed)
        except ValidationError as second_error:
            errors = _keep_remaining_errors(errors, second_error.errors())
            raise make_validation_error(errors, config_class, resolved, source) from None
        resolved = completed
    command_config._resolved = resolved
    command_config._public = public
    return command_config


def validate_config(resolved: Config, public: Config, explicit_keys: Collection[str], complete: bool) -> None:
    """Raise `UserError` if a key is unknown, invalid, or was set although it has no effect.

    Args:
        resolved: See `make_command_config`.
        public: Likewise.
        explicit_keys: The keys and config groups that the user set to other than their default.
        complete: Whether a required key without a value (`???`) is an error.
    """
    required_keys = [key for key, value in flatten_config(resolved).items() if value == MISSING]
    if required_keys and complete:
        raise UserError(f"scene4d {resolved['verb']} needs {' and '.join(f'{key}=...' for key in required_keys)}")
    if required_keys:
        _validate_incomplete_config(resolved)
        return
    try:
        unused_keys = make_command_config(resolved, public).get_unused_keys()
    except MissingKeyError:
        if complete:
            raise
        return
    for key in sorted(explicit_keys):
        for pattern, condition in unused_keys.items():
            if matches_key(key, [pattern]):
                raise UserError(f"{key} has no effect {condition.rstrip('.')}. Leave it out.")


def _validate_incomplete_config(resolved: Config) -> None:
    config_class = get_config_class(resolved["verb"])
    try:
        with suppress(MissingKeyError):
            config_class.model_validate(resolved)
    except ValidationError as error:
        if errors := [item for item in error.errors() if item["input"] != MISSING and item["type"] != "missing"]:
            raise make_validation_error(errors, config_class, resolved) from None


def _set_absent_keys_to_null(config: Config, errors: list[ErrorDetails]) -> Config:
    completed = copy.deepcopy(config)
    for error in errors:
        if error["type"] == "missing":
            *parent_names, name = find_error_location(error, config)
            parent = completed
            for parent_name in parent_names:
                parent = parent[parent_name]  # type: ignore[index]
            if isinstance(parent, dict):
                parent[str(name)] = None
    return completed


def _keep_remaining_errors(first_errors: list[ErrorDetails], second_errors: list[ErrorDetails]) -> list[ErrorDetails]:
    """Prefer the first attempt's wording ("is missing") for each key that is still invalid."""
    remaining = [
        first
        for first in first_errors
        if any(second["loc"][: len(first["loc"])] == first["loc"] for second in second_errors)
    ]
    return remaining or second_errors
