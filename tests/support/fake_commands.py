"""A replacement for the `run` function of every command but `table`, so that launching is tested without torch."""

import pytest

from scene4d.cli import main
from scene4d.experiments.launch import job, local
from scene4d.io.files import write_metrics
from scene4d.utils.errors import UserError


class FakeCommand:
    """Records each call and writes `metrics.json`. Local jobs run in the test's process.

    Attributes:
        directories: The output directory of each call.
        compute_metrics: Called with the resolved config and the output directory; it may raise.
        get_protocol: Called with the resolved config.
    """

    def __init__(self, monkeypatch):
        self.directories = []
        self.compute_metrics = lambda config, directory: {"depth/abs_rel": 0.5}
        self.get_protocol = lambda config: {"dataset": "fake"}
        self._run_real_command = job.run_command
        monkeypatch.setattr(job, "run_command", self._run)
        monkeypatch.setattr(local, "run_jobs", run_jobs_in_process)

    def _run(self, config, output_directory):
        if config.command == "table":
            self._run_real_command(config, output_directory)
            return
        self.directories.append(output_directory)
        metrics = self.compute_metrics(config.to_dict(), output_directory)
        write_metrics(output_directory, metrics, self.get_protocol(config.to_dict()))


def run_jobs_in_process(jobs, launcher):
    """Like the local launcher, a job that fails stops no other."""
    for directory in jobs:
        try:
            job.run_job(directory)
        except UserError as error:
            print(f"error: {error}")


def run_sweep(command, *overrides, out=None):
    """Run `scene4d COMMAND -m` in this process, and return its exit status or its error message."""
    with pytest.raises(SystemExit) as exit_request:
        main([command, "-m", *map(str, overrides), *([f"out={out}"] if out else [])])
    return exit_request.value.code


def snapshot_directory(directory):
    """Return the content of every file below `directory`, by relative path."""
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
