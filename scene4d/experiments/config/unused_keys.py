"""Refusal of settings whose lack of effect shows only once a command has opened its inputs."""

from collections.abc import Collection

from scene4d.experiments.config.composition import compose_jobs
from scene4d.experiments.specs.base import CommandConfig
from scene4d.io.provenance import flatten_config
from scene4d.utils.errors import UserError


def validate_keys_are_default(config: CommandConfig, command: str, keys: Collection[str], condition: str) -> None:
    """Raise `UserError` if one of the top-level `keys` differs from its default in `command`.

    `condition` completes the sentence "KEY has no effect ...". `CommandConfig.get_unused_keys` covers the settings
    whose lack of effect follows from the config alone.
    """
    defaults = compose_jobs(command, [], complete=False)[0].config
    default_values = flatten_config({key: defaults[key] for key in keys})
    values = config.to_dict()
    for key, value in flatten_config({key: values[key] for key in keys}).items():
        if value != default_values.get(key):
            raise UserError(f"{key} has no effect {condition}. Leave it out.")
