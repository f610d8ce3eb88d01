"""Validation of configs and of users' files with pydantic. Imports neither NumPy nor torch."""

import difflib
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar, get_args, overload

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, ValidatorFunctionWrapHandler, model_validator
from pydantic_core import ErrorDetails, InitErrorDetails

from scene4d.utils.errors import UserError

T = TypeVar("T")
Location = tuple[int | str, ...]

_MAX_REPORTED_KEYS = 3
_MAX_VALUE_LENGTH = 80
_MAPPING_ERROR_TYPES = ("model_type", "dict_type", "model_attributes_type", "dataclass_type")


class Schema(BaseModel):
    """Base class of validated mappings: immutable, and without unknown keys, NaN or infinity."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,
    )

    @classmethod
    def has_key(cls, key: str) -> bool:
        """Return whether the input mapping may hold `key`."""
        names = (field.alias or name for name, field in cls.model_fields.items())
        return cls.model_config.get("extra") == "allow" or key in names

    @model_validator(mode="wrap")
    @classmethod
    def _reject_booleans_as_numbers(cls, data: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        """pydantic's lax mode would convert `true` to 1."""
        validated = handler(data)
        for name, field in cls.model_fields.items() if isinstance(data, dict) else ():
            key = field.alias or name
            if isinstance(data.get(key), bool) and type(getattr(validated, name)) in (int, float):
                error = InitErrorDetails(type="float_type", loc=(key,), input=data[key])
                raise ValidationError.from_exception_data(cls.__name__, [error])
        return validated


@overload
def validate_data(schema: type[T], data: Any, source: object = None, prefix: str = "") -> T: ...
@overload
def validate_data(schema: Any, data: Any, source: object = None, prefix: str = "") -> Any: ...
def validate_data(schema: Any, data: Any, source: object = None, prefix: str = "") -> Any:
    """Validate `data` and return it as an instance of `schema`.

    Args:
        schema: A `Schema` subclass, or any type that pydantic supports, such as `dict[str, list[float]]`.
        data: Parsed JSON or YAML.
        source: The file that `data` was read from; it starts the error message.
        prefix: The dotted key of `data` within its config or file.

    Raises:
        UserError: One line that names each invalid key and its value. A validator reports an error with
            `raise ValueError("must be ...")`, and the key and the value are added. A `UserError` passes unchanged.
    """
    try:
        return _get_adapter(schema).validate_python(data)
    except ValidationError as error:
        raise make_validation_error(error.errors(), schema, data, source, prefix) from None


def validate_scalar(annotation: Any, value: Any, key: str, source: object = None) -> Any:
    """Validate one bool or number. An integer stays one where `annotation` is float, and a bool is not a number."""
    validated = validate_data(annotation, value, source, key)
    if isinstance(value, bool) and not isinstance(validated, bool):
        raise UserError(f"{f'{source}: ' if source else ''}{key} must be a number, got {value}.")
    return value if type(value) is int and type(validated) is float else validated


def make_validation_error(
    errors: Sequence[ErrorDetails], schema: Any, data: Any, source: object = None, prefix: str = ""
) -> UserError:
    """Convert pydantic's `errors` for `data` to a one-line `UserError`. See `validate_data` for the arguments."""
    errors_by_location: dict[Location, list[ErrorDetails]] = {}
    for error in errors:
        errors_by_location.setdefault(find_error_location(error, data), []).append(error)
    # A union reports one error per member. The member that matched furthest is the one that the user meant.
    locations = [
        location
        for location in errors_by_location
        if not any(other != location and other[: len(location)] == location for other in errors_by_location)
    ]
    # A misspelt key is also reported as a missing one, so unknown keys come first.
    locations.sort(key=lambda location: errors_by_location[location][0]["type"] != "extra_forbidden")
    sentences = [
        _describe_errors(errors_by_location[location], location, schema, prefix)
        for location in locations[:_MAX_REPORTED_KEYS]
    ]
    if len(locations) > _MAX_REPORTED_KEYS:
        sentences.append(f"In all, {len(locations)} keys are invalid.")
    message = " ".join(" ".join(sentences).splitlines())
    return UserError(message if source is None else f"{source}: {message}")


@cache
def _get_adapter(schema: Any) -> TypeAdapter:
    return TypeAdapter(schema)


def find_error_location(error: ErrorDetails, data: Any) -> Location:
    """Return the error's location without the names of union members that pydantic inserts."""
    location: list[int | str] = []
    node = data
    for part in error["loc"]:
        is_key = isinstance(node, dict) and part in node
        is_index = isinstance(node, list | tuple) and isinstance(part, int) and part < len(node)
        if is_key or is_index:
            location.append(part)
            node = node[part]
    if error["type"] == "missing":
        location.append(error["loc"][-1])
    return tuple(location)


def _describe_errors(errors: list[ErrorDetails], location: Location, schema: Any, prefix: str) -> str:
    key = _format_key(location, prefix)
    error = errors[0]
    if error["type"] == "missing":
        return f"{key} is missing."
    if error["type"] == "extra_forbidden":
        matches = difflib.get_close_matches(str(location[-1]), _collect_field_names(schema, set()), n=1)
        hint = f" Did you mean {_format_key((*location[:-1], matches[0]), prefix)}?" if matches else ""
        return f"Unknown key '{key}'.{hint}"
    requirements = list(dict.fromkeys(map(_describe_requirement, errors)))
    if not requirements[0].startswith("must "):  # a validator's own sentence
        sentence = f"{requirements[0].rstrip('.')}."
        return f"{key}: {sentence}" if key and key not in sentence else sentence
    alternatives = [requirements[0], *(text.removeprefix("must be ") for text in requirements[1:])]
    value = repr(error["input"])
    if len(value) > _MAX_VALUE_LENGTH:
        value = f"{value[:_MAX_VALUE_LENGTH]}..."
    return f"{key or 'The content'} {' or '.join(alternatives)}, got {value}."


def _describe_requirement(error: ErrorDetails) -> str:
    if error["type"] in _MAPPING_ERROR_TYPES:
        return "must be a mapping of keys to values"
    if error["type"] in ("value_error", "assertion_error"):
        return str(error["ctx"]["error"])
    if error["type"].startswith("bool_"):
        return "must be true or false"
    if error["type"] in ("tuple_type", "list_type"):
        return "must be a list"
    _, separator, requirement = error["msg"].partition(" should ")
    if not separator:
        return error["msg"]
    requirement = requirement.partition(", unable to")[0].partition(", got ")[0].partition(" after validation")[0]
    return f"must {requirement}".replace("a valid integer", "an integer").replace("a valid ", "a ")


def _format_key(location: Location, prefix: str) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    return (prefix + "".join(parts)).lstrip(".")


def _collect_field_names(annotation: Any, visited: set[type]) -> set[str]:
    """Return the field names of every model that `annotation` contains."""
    names: set[str] = set()
    children = list(get_args(annotation))
    if not children and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        if annotation in visited:
            return names
        visited.add(annotation)
        names.update(field.alias or name for name, field in annotation.model_fields.items())
        children = [field.annotation for field in annotation.model_fields.values()]
    return names.union(*(_collect_field_names(child, visited) for child in children))
