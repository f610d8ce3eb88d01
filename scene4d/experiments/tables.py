"""Collecting the results of a sweep into a table: one row per config, averaged over seeds."""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from scene4d.experiments.config.recipes import RowRecipe
from scene4d.experiments.launch import run_directory
from scene4d.experiments.launch.job import load_command_config
from scene4d.experiments.launch.run_directory import FingerprintCache
from scene4d.experiments.launch.sweep_record import JobRecord, SweepRecord, read_sweep_record
from scene4d.experiments.specs.base import get_config_class, matches_key
from scene4d.io.files import read_json, write_text
from scene4d.io.provenance import Provenance, fingerprint_values
from scene4d.report.tables import FORMATS, Cell, Row, Table
from scene4d.utils.errors import UserError, make_unknown_choice_error
from scene4d.utils.validation import Schema, validate_data

# Jobs that differ only in these keys, or in their command's RESUMABLE_KEYS, are repetitions of one row.
_REPETITION_KEYS = ("seed", "logger", "trainer.devices", "trainer.num_nodes")
_BASELINE_PREFIX = "baseline_"
_MAX_PROTOCOL_ITEMS = 16


class RunMetrics(Schema):
    """The content of `metrics.json`."""

    model_config = ConfigDict(extra="ignore")

    metrics: dict[str, float]
    protocol: dict[str, Any]


@dataclass(frozen=True)
class _Run:
    record: JobRecord
    provenance: Provenance
    results: RunMetrics | None  # None until the run has finished
    changed_inputs: list[str]


@dataclass(frozen=True)
class _Column:
    metric: str
    factor: float = 1


def write_tables(root: Path, output_directory: Path, metric_names: Sequence[str] | None = None) -> dict[str, str]:
    """Write the table of the sweep in `root` in every format, and return the texts by format name."""
    table = collect_table(root, metric_names)
    texts = {}
    for name, (suffix, format_table) in FORMATS.items():
        texts[name] = format_table(table)
        write_text(output_directory / f"table.{suffix}", texts[name])
    return texts


def read_run_metrics(directory: Path) -> RunMetrics | None:
    """Return the metrics of the run in `directory`, or None unless it has finished and has any."""
    path = directory / "metrics.json"
    if not (run_directory.is_finished(directory) and path.exists()):
        return None
    return validate_data(RunMetrics, read_json(path), path)


def collect_table(root: Path, metric_names: Sequence[str] | None = None) -> Table:
    """Read the sweep in `root`. The columns are `metric_names`, else the recipe's, else every headline metric."""
    record = read_sweep_record(root)
    recipe = record.table
    groups = _group_repetitions(_read_runs(root, record))
    all_results = [run.results for group in groups for run in group if run.results]
    columns = _select_columns(recipe.columns if recipe else {}, metric_names, all_results)

    row_recipes: dict[str | None, RowRecipe] = {**recipe.rows} if recipe else {}  # type: ignore[dict-item]
    for group in groups:  # the rows of a plain sweep, and those since removed from the recipe
        row_recipes.setdefault(group[0].record.row, RowRecipe.model_validate({}))
    rows = []
    for name, row_recipe in row_recipes.items():
        label = row_recipe.label or name or ""
        row_groups = [group for group in groups if group[0].record.row == name]
        for group in row_groups:
            group_label = " ".join([label, *group[0].record.swept, *_describe_distinction(group, row_groups)])
            rows.append(_make_row(group_label.strip(), group, columns, row_recipe.published))
        if not row_groups:
            status = "published only" if row_recipe.overrides is None else "not run"
            status += f": needs {row_recipe.needs}" if row_recipe.needs else ""
            rows.append(Row(label, status, [Cell(published=row_recipe.published.get(key, "")) for key in columns]))
    rows += _make_baseline_rows(all_results, columns)
    return Table(recipe.title if recipe else root.resolve().name, list(columns), rows, recipe.notes if recipe else [])


def _read_runs(root: Path, record: SweepRecord) -> list[_Run]:
    runs = []
    cache: FingerprintCache = {}
    for name, job_record in record.jobs.items():
        provenance = run_directory.read_run_provenance(root / name)
        if provenance is not None:
            results = read_run_metrics(root / name)
            changed_inputs = _find_changed_inputs(root / name, provenance, cache) if results else []
            runs.append(_Run(job_record, provenance, results, changed_inputs))
    return runs


def _find_changed_inputs(directory: Path, provenance: Provenance, cache: FingerprintCache) -> list[str]:
    fingerprints = {}
    if provenance.inputs:
        with suppress(UserError):  # the config may need environment variables that are not set here
            fingerprints = run_directory.fingerprint_inputs(load_command_config(directory), directory, cache)
    return [change.key for change in provenance.find_changes(provenance.model_copy(update={"inputs": fingerprints}))]


def _group_repetitions(runs: list[_Run]) -> list[list[_Run]]:
    """Return the runs of each row, one per seed. A finished run replaces another of the same seed."""
    groups_by_label: dict[tuple, list[dict[Any, _Run]]] = {}
    for run in runs:
        groups = groups_by_label.setdefault((run.record.row, *sorted(run.record.swept)), [])
        matching_groups = (group for group in groups if not any(_compare_runs(run, other) for other in group.values()))
        group = next(matching_groups, None)
        if group is None:
            group = {}
            groups.append(group)
        seed = str(run.provenance.settings.get("seed"))
        if run.results or seed not in group:
            group[seed] = run
    return [list(group.values()) for groups in groups_by_label.values() for group in groups]


def _compare_runs(run: _Run, other: _Run) -> list[str]:
    """Return `key=value` for each setting and input in which `run` is not a repetition of `other`."""
    settings = run.provenance.settings
    ignored_keys = (*_REPETITION_KEYS, *get_config_class(settings["verb"]).RESUMABLE_KEYS)
    forward_changes = run_directory.find_setting_changes(other.provenance, run.provenance, run.record.explicit_keys)
    backward_changes = run_directory.find_setting_changes(run.provenance, other.provenance, other.record.explicit_keys)
    # A key that one of the two lacks is in only one list, unless the user of the other has set it.
    keys = {change.key for change in forward_changes} & {change.key for change in backward_changes}
    differences = [f"{key}={settings.get(key)}" for key in sorted(keys) if not matches_key(key, ignored_keys)]
    input_changes = [change for change in other.provenance.find_changes(run.provenance) if change.is_input]
    return differences or [f"{change.key}#{change.new_value[:6]}" for change in input_changes]


def _describe_distinction(group: list[_Run], row_groups: list[list[_Run]]) -> list[str]:
    """Return what distinguishes `group` from the other groups that would have the same label."""
    swept = sorted(group[0].record.swept)
    others = [
        run for other in row_groups if other is not group and sorted(other[0].record.swept) == swept for run in other
    ]
    return list(dict.fromkeys(text for run in group for other in others for text in _compare_runs(run, other)))


def _select_columns(
    recipe_columns: Mapping[str, str], metric_names: Sequence[str] | None, results: list[RunMetrics]
) -> dict[str, _Column]:
    available_names = {name for result in results for name in result.metrics}
    if metric_names:
        if available_names and (unknown_names := [name for name in metric_names if name not in available_names]):
            raise make_unknown_choice_error("metric", unknown_names[0], available_names)
        return {name: _Column(name) for name in metric_names}
    if recipe_columns:
        return {heading: _Column(name, 100 if heading.endswith("%") else 1) for heading, name in recipe_columns.items()}
    headline_names = [name for name in available_names if name.count("/") == 1]
    return {name: _Column(name) for name in sorted(headline_names) if not name.startswith(_BASELINE_PREFIX)}


def _make_row(label: str, runs: list[_Run], columns: Mapping[str, _Column], published: Mapping[str, str]) -> Row:
    finished_runs = [run for run in runs if run.results]
    results = [run.results for run in runs if run.results]
    status = [f"{len(results)} run{'s' * (len(results) != 1)}"] if results else ["not finished"]
    if 0 < len(results) < len(runs):
        status.append(f"{len(runs) - len(results)} not finished")
    for heading, column in columns.items():
        undefined_count = sum(column.metric not in result.metrics for result in results)
        if 0 < undefined_count < len(results):
            status.append(f"{heading} undefined in {undefined_count}")
    if changed_inputs := dict.fromkeys(name for run in finished_runs for name in run.changed_inputs):
        status.append(f"stale: {' and '.join(changed_inputs)} changed since")
    if accepted := dict.fromkeys(name for run in finished_runs for name in run.provenance.accepted_changes):
        status.append(f"kept across a change of {' and '.join(accepted)}")
    cells = [_make_cell(results, column, published.get(heading, "")) for heading, column in columns.items()]
    differences = dict.fromkeys(reason for run in finished_runs for reason in run.record.differences)
    return Row(label, ", ".join(status), cells, list(differences), _merge_protocols(results))


def _make_cell(results: list[RunMetrics], column: _Column, published: str = "") -> Cell:
    values = [column.factor * result.metrics[column.metric] for result in results if column.metric in result.metrics]
    mean = statistics.fmean(values) if values else None
    standard_deviation = statistics.stdev(values) if len(values) > 1 else None
    return Cell(mean, standard_deviation, published)


def _make_baseline_rows(results: list[RunMetrics], columns: Mapping[str, _Column]) -> list[Row]:
    """The baseline has no weights, so every job that scored it on the same data has the same values."""
    cells = []
    for column in columns.values():
        baseline_column = _Column(_BASELINE_PREFIX + column.metric, column.factor)
        scored_results = [result for result in results if baseline_column.metric in result.metrics]
        cells.append(_make_cell(scored_results[:1], baseline_column))
    return [Row("ignoring the images", "baseline", cells)] if any(cell.mean is not None for cell in cells) else []


def _merge_protocols(results: list[RunMetrics]) -> dict[str, str]:
    """Return every non-empty protocol entry. Where the runs disagree, the values are joined by "or"."""
    merged = {}
    for key in dict.fromkeys(key for result in results for key in result.protocol):
        values = [result.protocol.get(key) for result in results]
        if any(value not in (None, "", [], {}) for value in values):
            merged[key] = " or ".join(dict.fromkeys(map(_format_protocol_value, values)))
    return merged


def _format_protocol_value(value: Any) -> str:
    if isinstance(value, list | dict) and len(value) > _MAX_PROTOCOL_ITEMS:
        return f"{len(value)} items (hash {fingerprint_values(value)[:6]})"
    return "not stated" if value is None else str(value)
