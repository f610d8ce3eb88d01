"""Instantiating the `_target_` nodes of a config.

Hydra's `instantiate` would wrap a `UserError` in its own exception, and read `${` in a path as an interpolation.
"""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from scene4d.experiments.config.migration import MOVED_TARGETS
from scene4d.utils.errors import UserError
from scene4d.utils.validation import validate_scalar

Config = dict[str, Any]


def instantiate_target(node: Any, **arguments: Any) -> Any:
    """Call the node's `_target_` with its other keys, which are instantiated first, and with `arguments`.

    With `_partial_: true` the result is a `functools.partial`. Without a `_target_` it is a dict, list or scalar.
    """
    if isinstance(node, list):
        return [instantiate_target(item) for item in node]
    if not isinstance(node, dict):
        return node
    skipped_keys = ("_target_", "_partial_", *arguments)
    keywords = {key: instantiate_target(value) for key, value in node.items() if key not in skipped_keys}
    if "_target_" not in node:
        return keywords | arguments
    target_name = str(node["_target_"])
    target = _import_target(target_name)
    is_partial = bool(node.get("_partial_"))
    if signature := _get_signature(target):
        bind_arguments = signature.bind_partial if is_partial else signature.bind
        try:
            bind_arguments(**keywords, **arguments)
        except TypeError as error:
            raise UserError(f"The settings do not fit {target_name}: {error}.") from error
        if target_name.startswith("scene4d."):  # other code's annotations may be narrower than what it accepts
            keywords = _validate_scalar_arguments(keywords, signature, target_name)
    call = partial(target, **keywords, **arguments)
    return call if is_partial else call()


def add_import_directory(directory: Path) -> None:
    """Let a `_target_` name the modules in `directory`, also in child processes."""
    path = str(directory.resolve())
    sys.path.insert(0, path)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [path, os.environ.get("PYTHONPATH")]))


def _import_target(name: str) -> Callable[..., Any]:
    if name in MOVED_TARGETS:
        raise UserError(f"_target_ {name} has moved. Write {MOVED_TARGETS[name]}.")
    try:
        target = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import {name}: {error}. If it is your own, pass its directory as --config-dir."
        ) from error
    if not callable(target):
        raise UserError(f"_target_ {name} is not a class or a function.")
    return target


def _get_signature(target: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(target)
    except ValueError:  # some built-in callables have none
        return None


def _validate_scalar_arguments(keywords: Config, signature: inspect.Signature, target_name: str) -> Config:
    validated = dict(keywords)
    for name, value in keywords.items():
        parameter = signature.parameters.get(name)
        if parameter is not None and value is not parameter.default and _is_scalar_annotation(parameter.annotation):
            validated[name] = validate_scalar(parameter.annotation, value, name, target_name)
    return validated


def _is_scalar_annotation(annotation: Any) -> bool:
    if get_origin(annotation) in (Union, UnionType):
        return all(map(_is_scalar_annotation, get_args(annotation)))
    return annotation in (bool, int, float, NoneType) or get_origin(annotation) is Literal
