"""`scene4d inspect`: report on a recording or a driving dataset, without mapping or training."""

import json
import shlex
from pathlib import Path

from PIL import Image

from scene4d.datamodules.driving.detection import detect_dataset
from scene4d.datamodules.indoor.formats.registry import find_format
from scene4d.experiments.config.composition import JobComposer
from scene4d.experiments.dataset_inspection import inspect_dataset
from scene4d.experiments.indoor.inspection import inspect_recording
from scene4d.experiments.specs.inspect import INSPECTION_FILE, OVERLAY_DIRECTORY, InspectConfig
from scene4d.experiments.specs.recording import RecordingSettings
from scene4d.io.files import atomic_write, write_text
from scene4d.io.inspection import Inspection
from scene4d.io.provenance import flatten_config
from scene4d.report.page import TableRows, write_report
from scene4d.utils.errors import UserError
from scene4d.utils.secrets import redact_secrets


def run(config: InspectConfig, output_directory: Path) -> None:
    """Print and save the inspection, and then raise if a check failed."""
    inspection = _inspect_input(config)
    sections = {"Left out": inspection.left_out, "Checks": inspection.checks, "Problems": inspection.problems}
    overlay_captions = _write_overlays(output_directory, inspection)
    content = {"version": 1, **vars(inspection), "overlays": overlay_captions}
    write_text(output_directory / INSPECTION_FILE, json.dumps(content, indent=2, ensure_ascii=False) + "\n")
    tables: dict[str, TableRows] = {"Found": [("Part", "Description"), *inspection.found.items()]}
    tables |= {name: [("Result",), *zip(sections[name])] for name in ("Left out", "Checks") if sections[name]}
    title = f"Inspection of {config.input or (config.data or {}).get('root') or 'the dataset'}"
    write_report(output_directory, title, {}, {}, inspection.overlays, inspection.problems, tables)

    label_width = max(map(len, inspection.found), default=0)
    lines = ["Found", *(f"  {label:<{label_width}}  {text}" for label, text in inspection.found.items())]
    for name, sentences in sections.items():
        lines += [name, *(f"  {sentence}" for sentence in sentences)] if sentences else []
    print(redact_secrets("\n".join([*lines, f"Report: {output_directory / 'report.html'}"])))
    if inspection.problems:
        raise UserError(f"The input fails {len(inspection.problems)} of its checks, as listed above.")


def _inspect_input(config: InspectConfig) -> Inspection:
    if config.input is None:
        return inspect_dataset(config.data or {}, config.samples)
    path = Path(config.input).expanduser()
    dataset_name = detect_dataset(path) if path.is_dir() and find_format(path) is None else None
    if dataset_name is None:
        return inspect_recording(config.input, config, config.samples)
    for key, value in flatten_config(config.model_dump(include=set(RecordingSettings.model_fields))).items():
        if value is not None:
            raise UserError(f"{key}={value} has no effect, since {config.input} is a dataset (data={dataset_name}).")
    overrides = [f"data={dataset_name}", f"data.root={path}"]
    if dataset_name == "waymo" and any(path.glob("*.tfrecord")):  # the directory of one split
        overrides = ["data=waymo", f"data.root={path.resolve().parent}", f"data.split={path.resolve().name}"]
    if dataset_name == "nuscenes" and not (path / "v1.0-trainval").exists():
        is_mini = (path / "v1.0-mini").exists()
        overrides += ["data.train_split=mini_train", "data.val_split=mini_val"] if is_mini else ["data.split=test"]
    job = JobComposer(config.command, overrides).compose_jobs()[0]
    inspection = inspect_dataset(job.config["data"], config.samples)
    inspection.found = {"settings": shlex.join(overrides), **inspection.found}
    return inspection


def _write_overlays(output_directory: Path, inspection: Inspection) -> dict[str, str]:
    """Replace the overlays of an earlier run, and return each caption by its file's relative path."""
    for path in output_directory.glob(f"{OVERLAY_DIRECTORY}/[0-9][0-9][0-9].jpg"):
        path.unlink()
    captions = {f"{OVERLAY_DIRECTORY}/{index:03d}.jpg": caption for index, caption in enumerate(inspection.overlays)}
    for name, caption in captions.items():
        with atomic_write(output_directory / name) as temporary_path:
            Image.fromarray(inspection.overlays[caption]).save(temporary_path, quality=90)
    return captions
