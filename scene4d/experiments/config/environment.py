"""Resolving interpolations while keeping the values of `${oc.env:NAME}` out of everything that is stored.

A *public* config has the reference in place of each such value, and lists the variables under `_environment_`.
"""

import os
import re
from collections.abc import Callable
from typing import Any

from omegaconf import OmegaConf
from omegaconf.resolvers import oc

from scene4d.experiments.config.instantiate import Config
from scene4d.io.provenance import fingerprint_values
from scene4d.utils.errors import UserError
from scene4d.utils.secrets import is_secret, register_secret

ENVIRONMENT_KEY = "_environment_"


def resolve_config(unresolved: Config) -> tuple[Config, Config]:
    """Resolve every interpolation, and return the resolved config and the public config."""
    names_by_value: dict[str, str] = {}

    def read_variable(name: str, *default: Any) -> str | None:
        if os.environ.get(name):
            names_by_value[_read_variable(name)] = name
        return oc.env(name, *default)

    OmegaConf.register_new_resolver("oc.env", read_variable, replace=True)
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(unresolved), resolve=True)
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
    if not names_by_value:
        return resolved, resolved
    pattern = re.compile("|".join(map(re.escape, sorted(names_by_value, key=len, reverse=True))))

    def insert_references(text: str) -> str:
        return pattern.sub(lambda match: f"${{oc.env:{names_by_value[match[0]]}}}", text)

    return resolved, _map_interpolated_strings(unresolved, resolved, insert_references)


def list_environment_variables(resolved: Config, public: Config) -> Config:
    """Return `public` with the names of the variables that it refers to under `_environment_`, if there are any."""
    names = set(re.findall(r"\$\{oc\.env:([^}]+)\}", repr(public)))
    names = {name for name in names if f"${{oc.env:{name}}}" not in repr(resolved)}  # not those in a literal path
    return public | {ENVIRONMENT_KEY: sorted(names)} if names else public


def restore_environment_values(public: Config) -> Config:
    """Return the resolved config for a public config, from the environment of this process."""
    config = {key: value for key, value in public.items() if key != ENVIRONMENT_KEY}
    values = {f"${{oc.env:{name}}}": _read_variable(name) for name in public.get(ENVIRONMENT_KEY, [])}
    if not values:
        return config
    pattern = re.compile("|".join(map(re.escape, values)))
    return _map_strings(config, lambda text: pattern.sub(lambda match: values[match[0]], text))


def fingerprint_environment(public: Config) -> dict[str, str]:
    """Hash each variable that `public` refers to. Secrets are left out, so a token can be rotated during a run."""
    values = {name: _read_variable(name) for name in public.get(ENVIRONMENT_KEY, [])}
    return {name: fingerprint_values(value) for name, value in values.items() if not is_secret(name, value)}


def _read_variable(name: str) -> str:
    if name not in os.environ:
        raise UserError(f"The config needs the environment variable {name}, which is not set.")
    value = os.environ[name]
    if is_secret(name, value):
        register_secret(name, value)
    return value


def _map_interpolated_strings(unresolved: Any, resolved: Any, function: Callable[[str], str]) -> Any:
    if isinstance(unresolved, dict):
        return {key: _map_interpolated_strings(unresolved[key], value, function) for key, value in resolved.items()}
    if isinstance(unresolved, list):
        return [_map_interpolated_strings(*pair, function) for pair in zip(unresolved, resolved, strict=True)]
    is_interpolation = isinstance(unresolved, str) and "${" in unresolved
    return _map_strings(resolved, function) if is_interpolation else resolved


def _map_strings(node: Any, function: Callable[[str], str]) -> Any:
    if isinstance(node, dict):
        return {key: _map_strings(value, function) for key, value in node.items()}
    if isinstance(node, list):
        return [_map_strings(item, function) for item in node]
    return function(node) if isinstance(node, str) else node
