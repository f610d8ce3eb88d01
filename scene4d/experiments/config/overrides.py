"""Hydra's override grammar, except that paths and query text stay as the shell passed them."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, QuotedString
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.errors import HydraException

from scene4d.experiments.specs.base import is_path_key
from scene4d.utils.errors import UserError

MAX_JOBS = 10_000


@dataclass(frozen=True)
class Override:
    """One `key=value`, `+key=value`, `~key` or `~key=value`."""

    key: str
    value: Any
    action: Literal["set", "add", "delete"] = "set"
    is_swept: bool = False

    def __str__(self) -> str:
        return f"{self.key}={self.value}"


@dataclass(frozen=True)
class Sweep:
    """An override with several values.

    Attributes:
        override: The key and the action; its value is unused.
        kind: `choice` and `range` enumerate `values`. `interval` is continuous between its two `values`.
        is_logarithmic: Whether it was written as `tag(log, ...)`.
    """

    override: Override
    kind: Literal["choice", "range", "interval"]
    values: list[Any] = field(default_factory=list)
    is_logarithmic: bool = False

    def make_override(self, value: Any) -> Override:
        """Return the override of one job of the sweep."""
        return replace(self.override, value=value, is_swept=True)


def is_literal_key(key: str) -> bool:
    """Return whether the value of `key` is a path or a query text, which Hydra's grammar must not parse."""
    return is_path_key(key) or key.rpartition(".")[2] == "text"


def get_override_key(text: str) -> str:
    """Return the dotted key of an override, without its `+` or `~`."""
    return text.partition("=")[0].lstrip("+~")


def parse_override(text: str, multirun: bool, list_options: Callable[[str], list[str]]) -> Override | Sweep:
    """Parse one command-line argument.

    Args:
        text: The argument.
        multirun: Whether `-m` was given, without which a sweep is an error.
        list_options: Returns the options of a config group, for `glob(...)`.
    """
    key = get_override_key(text)
    _, separator, value_text = text.partition("=")
    action: Any = {"+": "add", "~": "delete"}.get(text[:1], "set")
    if not key or not (separator or action == "delete"):
        raise UserError(f"'{text}' is not an override: write key=value, +key=value or ~key.")
    if not separator:
        return Override(key, None, action)
    if is_literal_key(key) and not (multirun and value_text.startswith("choice(")):
        return Override(key, None if value_text == "null" else value_text, action)
    try:
        parsed = OverridesParser.create().parse_overrides([text])[0]
        if not parsed.is_sweep_override():
            return Override(key, parsed.value(), action)
        if not multirun:
            raise UserError(f"'{text}' has several values: add -m to sweep them, or write a list as [a,b].")
        if action == "delete":
            raise UserError(f"'{text}' deletes a key, so it cannot be swept.")
        sweep = _make_sweep(Override(key, None, action), parsed, list_options)
    except (HydraException, ValueError) as error:
        first_line = str(error).partition("\n")[0]
        raise UserError(f"Cannot parse '{text}': {first_line}") from error
    if not sweep.values:
        raise UserError(f"'{text}' has no values.")
    if len(sweep.values) > MAX_JOBS:
        raise UserError(f"A sweep may have at most {MAX_JOBS} jobs, but '{text}' has more values.")
    return sweep


def expand_grid(items: Sequence[Override | Sweep]) -> list[list[Override]]:
    """Return the overrides of each job: the Cartesian product of the sweeps in `items`."""
    axes = [list(map(item.make_override, item.values)) if isinstance(item, Sweep) else [item] for item in items]
    job_count = math.prod(map(len, axes))
    if job_count > MAX_JOBS:
        raise UserError(f"A sweep may have at most {MAX_JOBS} jobs, got {job_count}.")
    return [list(overrides) for overrides in itertools.product(*axes)]


def _make_sweep(override: Override, parsed: HydraOverride, list_options: Callable[[str], list[str]]) -> Sweep:
    definition: Any = parsed.value() if parsed.is_interval_sweep() else parsed._value
    if isinstance(definition, Glob):
        return Sweep(override, "choice", definition.filter(list_options(override.key)))
    if unknown_tags := definition.tags - ({"log"} if isinstance(definition, IntervalSweep) else set()):
        raise ValueError(f"tag {min(unknown_tags)} has no effect; only tag(log, interval(a,b)) does.")
    if isinstance(definition, IntervalSweep):
        bounds: list[Any] = [definition.start, definition.end]
        is_logarithmic = "log" in definition.tags
        if not (0 if is_logarithmic else -math.inf) < bounds[0] < bounds[1] < math.inf:
            raise ValueError("the bounds of an interval must be finite and increasing, and positive with tag(log).")
        return Sweep(override, "interval", bounds, is_logarithmic)
    values = [_unquote(value) for value in itertools.islice(parsed.sweep_iterator(), MAX_JOBS + 1)]
    if is_literal_key(override.key):
        values = [None if value is None else str(value) for value in values]
    return Sweep(override, "range" if parsed.is_range_sweep() else "choice", values)


def _unquote(value: Any) -> Any:
    if isinstance(value, list):
        return [_unquote(item) for item in value]
    if isinstance(value, dict):
        return {_unquote(key): _unquote(item) for key, item in value.items()}
    return value.text if isinstance(value, QuotedString) else value
