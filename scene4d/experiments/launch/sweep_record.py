"""`sweep.json`: the jobs of a sweep, and the table recipe that they belong to."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from scene4d.experiments.config.composition import Job
from scene4d.experiments.config.recipes import RowRecipe, SelectedTable
from scene4d.experiments.launch.claim import make_foreign_file_error
from scene4d.experiments.launch.run_directory import CONFIG_FILE, SWEEP_FILE
from scene4d.experiments.specs.table import TABLE_FILES
from scene4d.io.files import read_json, write_text
from scene4d.utils.errors import UserError
from scene4d.utils.validation import Schema, validate_data

VERSION = 1
SEARCH_FILE = "search.json"


class JobRecord(Schema):
    """One job of a sweep. See `Job` and `JobSpec` for the fields; `swept` omits the seed."""

    row: str | None
    swept: list[str]
    differences: list[str] = Field(alias="differs")
    explicit_keys: list[str] = Field([])


class SweepRecord(Schema):
    """The content of `sweep.json`. `jobs` is keyed by directory name."""

    version: int
    table: SelectedTable | None
    jobs: dict[str, JobRecord]


def read_sweep_record(root: Path) -> SweepRecord:
    """Read the record of the sweep in `root`."""
    path = root / SWEEP_FILE
    if not path.is_file():
        raise UserError(f"{root} is not the directory of a sweep: it has no {SWEEP_FILE}.")
    content = read_json(path)
    if not isinstance(content, dict) or content.get("version") != VERSION:
        raise UserError(f"{path} is not a sweep record of version {VERSION}. A newer scene4d may have written it.")
    # Release 0.1.0 copied unknown keys from the recipe.
    table = _drop_unknown_keys(content.get("table"), SelectedTable)
    if isinstance(table, dict) and isinstance(table.get("rows"), dict):
        table["rows"] = {name: _drop_unknown_keys(row, RowRecipe) for name, row in table["rows"].items()}
    return validate_data(SweepRecord, content | {"table": table}, path)


def validate_sweep_directory(root: Path, table: SelectedTable | None, is_search: bool = False) -> None:
    """Raise `UserError` if `root` holds a single run, another kind of sweep, or files that this one would overwrite."""
    if (root / CONFIG_FILE).exists():
        raise UserError(f"{root} holds a single run ({CONFIG_FILE}). Choose another out=.")
    if not (root / SWEEP_FILE).exists():
        for name in TABLE_FILES if table else ():
            if (root / name).exists():
                raise make_foreign_file_error(root, name)
        return
    stored_table = read_sweep_record(root).table
    if (stored_table and (stored_table.name, stored_table.scale)) != (table and (table.name, table.scale)):
        raise UserError(f"{root} holds the sweep of another table or scale. Choose another out=.")
    if (root / SEARCH_FILE).exists() != is_search:
        raise UserError(f"{root} holds a {'grid sweep' if is_search else 'search'}. Choose another out=.")


def record_jobs(root: Path, jobs: Mapping[Path, Job]) -> None:
    """Add `jobs` to the record, so that rows and seeds can join a sweep later. The caller holds the lock of `root`."""
    records = dict(read_sweep_record(root).jobs) if (root / SWEEP_FILE).exists() else {}
    for directory, job in jobs.items():
        swept = [str(override) for override in job.swept_overrides if override.key != "seed"]
        records[directory.name] = JobRecord(
            row=job.spec.row, swept=swept, differs=job.spec.differences, explicit_keys=job.explicit_keys
        )
    record = SweepRecord(version=VERSION, table=next(iter(jobs.values())).spec.table, jobs=records)
    content = record.model_dump(by_alias=True, exclude_unset=True)
    write_text(root / SWEEP_FILE, json.dumps(content, indent=2, ensure_ascii=False))


def _drop_unknown_keys(content: Any, schema: type[Schema]) -> Any:
    if not isinstance(content, dict):
        return content
    return {key: value for key, value in content.items() if schema.has_key(key)}
