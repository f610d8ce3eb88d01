"""Errors that the user can fix. The command line prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

_MAX_LISTED_CHOICES = 40


class UserError(Exception):
    """Invalid input or a missing requirement. The message names the cause."""


def make_unknown_choice_error(kind: str, name: object, choices: Iterable[str]) -> UserError:
    """Return the error for a `name` of some `kind` that is not in `choices`, with the closest matches or the list."""
    sorted_choices = sorted(choices)
    if close_matches := difflib.get_close_matches(str(name), sorted_choices, n=3):
        hint = f"Did you mean {' or '.join(close_matches)}?"
    else:
        hint = f"Choose from: {', '.join(sorted_choices[:_MAX_LISTED_CHOICES])}."
    return UserError(f"Unknown {kind} '{name}'. {hint}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import the optional dependency `module`, or raise a UserError with the command that installs `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f'This needs {module} ({error}). In the checkout, run: pip install ".[{extra}]"') from error
    except ImportError as error:  # for example a missing system library, which pip does not install
        raise UserError(f"{module} is installed, but cannot be loaded: {error}") from error
