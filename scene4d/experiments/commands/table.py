"""`scene4d table`."""

from pathlib import Path

from scene4d.experiments.specs.table import TableConfig
from scene4d.experiments.tables import write_tables


def run(config: TableConfig, output_directory: Path) -> None:
    metric_names = [config.metrics] if isinstance(config.metrics, str) else config.metrics
    print(write_tables(config.sweep, output_directory, metric_names)[config.format], end="")
