"""A job's Weights & Biases run, from before its first stage until its exit status is known."""

import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from scene4d.experiments.config.composition import format_yaml
from scene4d.experiments.config.instantiate import Config
from scene4d.experiments.launch import run_directory
from scene4d.experiments.specs.base import CommandConfig
from scene4d.io.files import read_json, write_text
from scene4d.utils.errors import UserError, import_extra

_MAX_FIGURE_NAME_LENGTH = 60


@contextmanager
def open_wandb_run(config: CommandConfig, output_directory: Path) -> Iterator[None]:
    """With `logger=wandb`, run the block inside a W&B run, and log the job's results if it succeeds.

    Args:
        config: The job's config. It is uploaded without the values of environment variables.
        output_directory: The job's directory, which names the run.
    """
    options = config.to_dict().get("logger", {})
    if options.get("name") != "wandb":
        yield
        return
    from scene4d.report.page import collect_figures  # it imports NumPy, which the launcher does without

    if options.get("offline", False):
        os.environ["WANDB_ERROR_REPORTING"] = "false"  # the client would still send its own errors
    wandb = import_extra("wandb", "wandb")
    directory = output_directory.resolve()
    sweep_name = directory.parent.name if (directory.parent / run_directory.SWEEP_FILE).exists() else None
    try:
        run = wandb.init(
            id=_get_run_id(config.to_public_dict(), directory),
            resume="allow",
            name=directory.name,
            project=options.get("project"),
            entity=options.get("entity"),
            tags=options.get("tags"),
            group=options.get("group") or sweep_name,
            job_type=config.command,
            mode="offline" if options.get("offline", False) else None,
            dir=directory,
            config=config.to_public_dict(),
            allow_val_change=True,  # an extended run has another step limit
        )
    except wandb.errors.Error as error:
        raise UserError(f"W&B cannot start: {error} (logger.offline=true needs no account)") from error
    run.define_metric("*", step_metric="trainer/global_step")
    try:
        with collect_figures() as figures:
            yield
        _log_results(wandb, run, directory, figures, options.get("log_model", False))
    except BaseException:
        with suppress(Exception):  # the job's own error is the one to report
            wandb.teardown(exit_code=1)  # unlike finish(), it leaves nothing to fail at exit if the service is gone
        raise
    run.finish(exit_code=0)


def _get_run_id(config: Config, directory: Path) -> str:
    """Return an id that is the same for every start of this run, and differs from that of any other."""
    # The client names the directory of each start [offline-]run-<date>_<time>-<id>.
    earlier_starts = sorted(directory.glob("wandb/*run-*_*-*"), key=lambda path: path.name.split("-")[-2])
    if earlier_starts and (directory / "checkpoints").exists():  # it resumes, perhaps with a changed config
        return earlier_starts[-1].name.rpartition("-")[2]
    token_path = directory / "wandb" / "token"
    if not token_path.exists():
        write_text(token_path, uuid.uuid4().hex)
    return run_directory.compute_digest(token_path.read_text(encoding="utf-8") + format_yaml(config))


def _log_results(wandb: Any, run: Any, directory: Path, figures: Mapping[str, Any], log_model: bool) -> None:
    """Log the job's metrics, its protocol, the figures of its report and, with `log_model`, its last checkpoint."""
    results = read_json(directory / "metrics.json")
    run.summary.update(results["metrics"] | {"protocol": results["protocol"]})
    values = {"results": wandb.Table(["metric", "value"], [list(item) for item in results["metrics"].items()])}
    for caption, image in figures.items():
        name = re.sub(r"\W+", "_", caption.lower()).strip("_")[:_MAX_FIGURE_NAME_LENGTH]
        values[f"pictures/{name}"] = wandb.Image(image, caption=caption)
    run.log(values)
    checkpoint_path = directory / "checkpoints" / "last.ckpt"
    if log_model and checkpoint_path.exists():
        run.log_artifact(str(checkpoint_path), name=f"model-{run.id}", type="model")
