"""The result that a finished command prints."""

import math
from collections.abc import Mapping
from pathlib import Path


def print_metrics(output_directory: Path, metrics: Mapping[str, float]) -> None:
    """Print the main metrics. Breakdowns by class or range (`task/metric/part`) are only in `metrics.json`."""
    main_metrics = {
        name: value for name, value in sorted(metrics.items()) if name.count("/") <= 1 and not math.isnan(value)
    }
    name_width = max(map(len, main_metrics), default=0)
    for name, value in main_metrics.items():
        number_format = ".0f" if value >= 1000 else ".4g"
        print(f"  {name:<{name_width}}  {value:{number_format}}")
    print(f"Results: {output_directory}")
    report_path = output_directory / "report.html"
    if report_path.exists():
        print(f"Report:  {report_path}")
