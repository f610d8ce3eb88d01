"""The config of `scene4d table`."""

from pathlib import Path
from typing import Literal

from scene4d.experiments.specs.base import CommandConfig, UserPath

TABLE_FILES = ("table.md", "table.csv", "table.tex")


class TableConfig(CommandConfig):
    ALWAYS_RERUNS = True

    out: UserPath | None
    sweep: UserPath
    format: Literal["markdown", "csv", "latex"]
    metrics: list[str] | str | None

    def get_outputs(self) -> tuple[str, ...]:
        return TABLE_FILES

    def get_inputs(self) -> dict[str, Path]:
        return {}
