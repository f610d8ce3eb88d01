"""Table recipes: from `experiment=tables/NAME` to the overrides of each row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field

from scene4d.experiments.config.groups import CONFIG_DIRECTORY, ConfigGroups
from scene4d.experiments.config.overrides import get_override_key, is_literal_key
from scene4d.experiments.config.yaml_files import parse_yaml, read_text
from scene4d.experiments.specs.base import get_config_class, matches_key
from scene4d.utils.errors import UserError, make_unknown_choice_error
from scene4d.utils.validation import Schema, validate_data

Scale = Literal["paper", "small", "tiny"]

_SCALES_FILE = CONFIG_DIRECTORY / "experiment" / "tables" / "_scales.yaml"
_TABLE_KEYS = ("experiment", "scale", "row")
# Like paths and a command's RESUMABLE_KEYS, these leave a row comparable with the paper's.
_NEUTRAL_KEYS = (
    "launcher",
    "logger",
    "seed",
    "device",
    "attention",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.accelerator",
)


def _require_text(value: object) -> object:
    if not isinstance(value, str):
        raise ValueError("must be text in quotes, so that its digits are kept")
    return value


class RowRecipe(Schema):
    """One row of a table. A row without `set` only shows its published figures."""

    label: str | None = None
    overrides: list[str] | None = Field(None, alias="set")
    needs: str | None = None
    published: dict[str, Annotated[str, BeforeValidator(_require_text)]] = Field(default_factory=dict)


class TableRecipe(Schema):
    """The content of `experiment/tables/NAME.yaml`."""

    title: str
    command: str = Field(alias="verb")
    generated: str
    overrides: list[str] = Field([], alias="set")
    paper_overrides: list[str] = Field([], alias="paper")
    differences: list[str] = Field([], alias="differs")
    notes: list[str] = Field([])
    columns: dict[str, str]
    rows: dict[str, RowRecipe]


class SelectedTable(TableRecipe):
    """A recipe with the name and the scale that it was selected by, as `sweep.json` stores it."""

    name: str
    scale: Scale


@dataclass
class JobSpec:
    """A command line to compose.

    Attributes:
        differences: Why the row's figures cannot be compared with the paper's.
        replaced_keys: Top-level keys that keep their values from outside the row's `experiment`.
        trains_checkpoint: Whether the job runs first, to train the checkpoint that the rows score.
    """

    command: str
    overrides: list[str]
    row: str | None = None
    table: SelectedTable | None = None
    differences: list[str] = field(default_factory=list)
    replaced_keys: Sequence[str] = ()
    trains_checkpoint: bool = False


def make_job_specs(command: str, overrides: Sequence[str], groups: ConfigGroups) -> list[JobSpec]:
    """Return the command line as it is, or one command line per row if it selects a table recipe."""
    values = {get_override_key(text): text.partition("=")[2] for text in overrides}
    name = values.get("experiment", "")
    path = groups.find_file("experiment", name) if name.startswith("tables/") else None
    if path is None:
        return [JobSpec(command, list(overrides))]
    table = read_table_recipe(path, name, values.get("scale", "paper"))
    if table.command != command:
        raise UserError(f"Run {name} with scene4d {table.command}.")
    user_overrides = [text for text in overrides if get_override_key(text) not in _TABLE_KEYS]

    specs = []
    differences = table.differences
    scale_overrides = table.paper_overrides
    replaced_keys = []
    if table.scale != "paper":
        presets = parse_yaml(read_text(_SCALES_FILE), _SCALES_FILE)
        checkpoint_overrides = presets.pop("checkpoint")[table.scale]
        if table.generated not in presets:
            raise make_unknown_choice_error("generated:", table.generated, presets)
        preset = presets[table.generated]
        differences = [preset["differs"]]
        scale_overrides = preset[table.scale]
        replaced_keys = preset["replaces"]
        if preset.get("needs_checkpoint") and "checkpoint" not in values:
            launcher_overrides = [text for text in user_overrides if matches_key(get_override_key(text), ["launcher"])]
            specs.append(
                JobSpec("train", checkpoint_overrides + launcher_overrides, None, table, trains_checkpoint=True)
            )
            scale_overrides = [*scale_overrides, "checkpoint=model"]  # `launch_sweep` prepends the sweep directory

    if changed_overrides := [text for text in user_overrides if not _is_neutral_key(command, get_override_key(text))]:
        differences = [*differences, f"changed settings ({' '.join(changed_overrides)})"]
    for row in _select_rows(table, values.get("row")):
        row_overrides = [*table.overrides, *scale_overrides, *(table.rows[row].overrides or []), *user_overrides]
        specs.append(JobSpec(command, row_overrides, row, table, differences, replaced_keys))
    return specs


def read_table_recipe(path: Path, name: str, scale: str = "paper") -> SelectedTable:
    """Read and validate the recipe in `path`, which `experiment=<name> scale=<scale>` selects."""
    if scale not in get_args(Scale):
        raise make_unknown_choice_error("scale", scale, get_args(Scale))
    content = parse_yaml(read_text(path), path)
    recipe = validate_data(TableRecipe, content, path)
    for row_name, row in recipe.rows.items():
        if unknown_headings := [heading for heading in row.published if heading not in recipe.columns]:
            description = f"column in {path}, rows.{row_name}.published:"
            raise make_unknown_choice_error(description, unknown_headings[0], recipe.columns)
    return validate_data(SelectedTable, content | {"name": name, "scale": scale}, path)


def _select_rows(table: TableRecipe, selection: str | None) -> list[str]:
    runnable_rows = [name for name, row in table.rows.items() if row.overrides is not None]
    if selection:
        names = selection.strip("[]").split(",")
    else:
        names = [name for name in runnable_rows if not table.rows[name].needs]
    if unknown_rows := [name for name in names if name not in runnable_rows]:
        raise make_unknown_choice_error("row", unknown_rows[0], runnable_rows)
    if not names:
        raise UserError("The table has no row to run: give one a set:, or name one that has needs: with row=.")
    return names


def _is_neutral_key(command: str, key: str) -> bool:
    return is_literal_key(key) or matches_key(key, (*_NEUTRAL_KEYS, *get_config_class(command).RESUMABLE_KEYS))
