"""The `scene4d` command line. It imports neither torch nor Lightning, so help and config errors are immediate."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from scene4d.experiments import console
from scene4d.experiments.config.composition import Job, JobComposer, format_yaml
from scene4d.experiments.config.groups import format_help, get_command_summaries
from scene4d.experiments.config.instantiate import add_import_directory
from scene4d.experiments.launch.dispatch import launch_job, launch_sweep
from scene4d.experiments.launch.search import launch_search
from scene4d.utils import signals
from scene4d.utils.errors import UserError, make_unknown_choice_error
from scene4d.utils.secrets import redact_secrets


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments`, by default those of the process."""
    parser = _make_parser()
    options, remaining_arguments = parser.parse_known_args(arguments)
    if unknown_options := [argument for argument in remaining_arguments if argument.startswith("-")]:
        parser.error(f"unknown option {unknown_options[0]}; settings are written key=value")
    if (options.resolve or options.package) and not options.cfg:
        parser.error("--resolve and --package need --cfg job")
    options.overrides += remaining_arguments
    with _export_console_options(options), console.handle_user_errors(options.command):
        console.configure_logging()
        try:
            with signals.handle_stop_signals():
                _run_command_line(options)
        except signals.RunStopped:
            raise UserError("Stopped before the end. The same command resumes.") from None


def _run_command_line(options: argparse.Namespace) -> None:
    composer = JobComposer(options.command, options.overrides, options.multirun, options.config_dir)
    if options.config_dir:
        add_import_directory(options.config_dir)
    if options.help:
        print(format_help(options.command, options.config_dir))
    elif options.cfg:
        jobs = composer.compose_jobs(complete=False)
        print("---\n".join(_format_config(job, options.resolve, options.package) for job in jobs), end="")
    elif composer.is_search:
        sys.exit(launch_search(composer, options.accept_changed_inputs))
    elif options.multirun or composer.is_table:
        sys.exit(launch_sweep(composer.compose_jobs(), options.accept_changed_inputs))
    else:
        launch_job(composer.compose_jobs()[0], options.accept_changed_inputs)


def _format_config(job: Job, resolve_environment: bool, package: str | None) -> str:
    node: Any = job.config if resolve_environment else job.public_config
    for name in package.split(".") if package else []:
        known_names = node if isinstance(node, dict) else {}
        if name not in known_names:
            raise make_unknown_choice_error("--package", package, known_names)
        node = node[name]
    return redact_secrets(format_yaml(node))


@contextmanager
def _export_console_options(options: argparse.Namespace) -> Iterator[None]:
    """Put `--log-level` and `--traceback` in the environment for the duration of the command."""
    values = {console.LOG_LEVEL_VARIABLE: options.log_level, console.TRACEBACK_VARIABLE: options.traceback}
    previous_values = {name: os.environ.get(name) for name, value in values.items() if value}
    os.environ.update({name: values[name] for name in previous_values})
    try:
        yield
    finally:
        for name, previous_value in previous_values.items():
            if previous_value is None:
                del os.environ[name]
            else:
                os.environ[name] = previous_value


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scene4d",
        description="Train and evaluate Foundation4D; map and query rooms with FreeOcc.",
        epilog="`scene4d COMMAND --help` lists a command's settings.",
    )
    parser.add_argument("--version", action="version", version=version("scene4d"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in get_command_summaries().items():
        subparser = subparsers.add_parser(name, help=summary.replace("%", "%%"), add_help=False, allow_abbrev=False)
        subparser.add_argument("overrides", nargs="*")
        subparser.add_argument("-h", "--help", action="store_true")
        subparser.add_argument("-m", "--multirun", action="store_true")
        subparser.add_argument("-c", "--cfg", choices=["job"])
        subparser.add_argument("--resolve", action="store_true")
        subparser.add_argument("-p", "--package")
        subparser.add_argument("--config-dir", type=Path)
        subparser.add_argument("--log-level", type=str.lower, choices=console.LOG_LEVELS)
        subparser.add_argument("--traceback", action="store_const", const="1")
        subparser.add_argument("--accept-changed-inputs", action="store_true")
    return parser
