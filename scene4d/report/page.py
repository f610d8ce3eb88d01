"""`report.html`: one self-contained page with a run's problems, metrics, figures and protocol."""

import base64
import io
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from scene4d.io.files import write_text
from scene4d.report.metric_names import describe_metric, select_headline_keys
from scene4d.report.problems import list_problems

FigureImage = UInt8[np.ndarray, "height width 3"]  # RGB
TableRows = Sequence[Sequence[Any]]  # the first row is the header

_MAX_OPEN_TABLE_ROWS = 15
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; color: #222 }
h1 { font-size: 1.6em; overflow-wrap: anywhere } h2 { font-size: 1.25em; margin-top: 1.6em }
table { border-collapse: collapse } th { text-align: left }
td, th { padding: .15em 1.5em .15em 0; border-bottom: 1px solid #ddd; vertical-align: baseline }
td { overflow-wrap: anywhere } small, code, .metrics td:nth-child(3) { color: #666; font-size: 13px }
.metrics td:nth-child(2) { text-align: right } .metrics td:nth-child(2), .protocol td:first-child { white-space: pre }
.problems { background: #fff4e0; border-left: 4px solid #d97706; padding: .6em 1em; overflow-wrap: anywhere }
.problems h2, .problems ul { margin: .2em 0 }
.headlines { display: grid; grid-template-columns: repeat(auto-fill, minmax(230px, 1fr)); gap: 12px; margin: 1em 0 }
.headlines div { background: #f3f4f6; border-radius: 6px; padding: .6em .9em; overflow-wrap: anywhere }
.headlines b { display: block; font-size: 1.7em } .headlines small { display: block; line-height: 1.3 }
figure { margin: 2em 0 } figcaption { font-weight: 600; margin-bottom: .4em } img { max-width: 100% }
details { margin: 1em 0 } summary { font-weight: 600; cursor: pointer }
"""
_collected_figures: ContextVar[dict[str, FigureImage] | None] = ContextVar("collected_figures", default=None)


@contextmanager
def collect_figures() -> Iterator[dict[str, FigureImage]]:
    """Yield a dictionary that receives, by caption, the figures of every `write_report` call within the block."""
    figures: dict[str, FigureImage] = {}
    token = _collected_figures.set(figures)
    try:
        yield figures
    finally:
        _collected_figures.reset(token)


def write_report(
    output_directory: Path,
    title: str,
    metrics: Mapping[str, float],
    protocol: Mapping[str, Any],
    figures: Mapping[str, FigureImage],
    problems: Iterable[str] = (),
    tables: Mapping[str, TableRows] | None = None,
) -> None:
    """Write `report.html`. All text is escaped.

    Args:
        output_directory: The run's directory.
        title: The page's heading.
        metrics: By their keys in `metrics.json`. The main ones lead the page, and all are listed below the figures.
        protocol: The settings that define the metrics.
        figures: By caption.
        problems: Sentences that are shown first, before those of `list_problems`.
        tables: By heading. They precede the figures, and a long one starts collapsed.
    """
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>',
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style><h1>{escape(title)}</h1>',
    ]
    if all_problems := dict.fromkeys([*problems, *list_problems(metrics, protocol)]):
        items = "".join(f"<li>{escape(problem)}</li>" for problem in all_problems)
        parts.append(f'<section class="problems"><h2>Problems</h2><ul>{items}</ul></section>')
    values = {key: value for key, value in metrics.items() if not math.isnan(value)}
    is_metric = protocol.get("scale") != "arbitrary" and (protocol.get("mode") != "mono" or "scale" in protocol)
    headlines = "".join(_render_headline(key, values[key]) for key in select_headline_keys(values, is_metric))
    parts.append(f'<section class="headlines">{headlines}</section>')
    for heading, (header, *rows) in (tables or {}).items():
        summary = f"<summary>{escape(heading)} ({len(rows)})</summary>"
        is_open = len(rows) <= _MAX_OPEN_TABLE_ROWS
        parts.append(f"<details{' open' * is_open}>{summary}{_render_table(rows, header)}</details>")
    parts += [_render_figure(caption, image) for caption, image in figures.items()]
    if main_values := {key: value for key, value in values.items() if key.count("/") <= 1}:
        parts.append(f"<h2>All metrics</h2>{_render_metrics(main_values)}")
    if breakdown := {key: value for key, value in values.items() if key not in main_values}:
        parts.append(f"<details><summary>By class, range and variant</summary>{_render_metrics(breakdown)}</details>")
    if protocol:
        rows = [(key.replace("_", " "), value) for key, value in protocol.items()]
        parts.append(f'<h2>Protocol</h2><section class="protocol">{_render_table(rows)}</section>')
    write_text(output_directory / "report.html", "\n".join([*parts, "</html>"]))
    if (collected_figures := _collected_figures.get()) is not None:
        collected_figures.update(figures)


def _format_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return "; ".join(f"{name}: {item}" for name, item in value.items()) or "none"
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None else str(value)


def _explain_metric(key: str) -> str:
    description = describe_metric(key)
    return "; ".join(filter(None, [description.meaning, description.better and f"{description.better} is better"]))


def _render_headline(key: str, value: float) -> str:
    description = describe_metric(key)
    number = escape(description.format_value(value))
    return f"<div>{escape(description.name)}<b>{number}</b><small>{escape(_explain_metric(key))}</small></div>"


def _render_metrics(values: Mapping[str, float]) -> str:
    rows = []
    for key, value in sorted(values.items()):
        description = describe_metric(key)
        texts = description.name, description.format_value(value), _explain_metric(key)
        cells = "".join(f"<td>{escape(text)}</td>" for text in texts)
        rows.append(f"<tr>{cells}<td><code>{escape(key)}</code></td></tr>")
    return f'<table class="metrics">{"".join(rows)}</table>'


def _render_table(rows: TableRows, header: Sequence[str] = ()) -> str:
    lines = ["".join(f"<th>{escape(text)}</th>" for text in header)]
    lines += ["".join(f"<td>{escape(_format_value(value))}</td>" for value in row) for row in rows]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines if line) + "</table>"


def _render_figure(caption: str, image: FigureImage) -> str:
    png = io.BytesIO()
    Image.fromarray(image).save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return f'<figure><figcaption>{escape(caption)}</figcaption><img alt="{escape(caption)}" src="{url}"></figure>'
