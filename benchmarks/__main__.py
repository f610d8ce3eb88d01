"""Check scene4d's results, then time it beside each peer that is installed, on the GPU if there is one.

python -m benchmarks [NAME ...] [--cpu] [--list]

Each benchmark runs in its own process, and reports its first call, which compiles, separately from the steady state.
Those on real recordings read the directory SCENE4D_TEST_DATA, and are skipped without it. The exit status is 1 if a
benchmark fails or finds a wrong result.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.kernel_speed import KERNELS
from benchmarks.kernels.case import HAS_GPU

DATA_VARIABLE = "SCENE4D_TEST_DATA"


def get_commands(use_gpu):
    """Return the command lines of each benchmark: a module and its arguments. `{data}` is the data directory."""
    tum_mapping = "mapping speed {data}/indoor/rgbd_dataset_freiburg1_rpy"
    if use_gpu:
        model_options = "--forward 4 48 --modes default fp8 eager"
        room_options = ""
        mapping_commands = [
            "mapping speed room",
            tum_mapping,
            f"{tum_mapping} semantics=trident --runs 1",
            "mapping speed room mode=mono",
        ]
    else:
        model_options = "--forward 4 --set model=tiny"
        room_options = " semantics=none"
        mapping_commands = [
            f"{command} semantics=none device=cpu --runs 1"
            for command in ("mapping speed room", tum_mapping, "mapping speed {data}/indoor/hololens")
        ]
    return {name: [f"kernel_speed {name}"] for name in KERNELS} | {
        "foundation4d": [f"foundation4d --stages short {model_options}"],
        "freeocc": mapping_commands,
        "rooms": [f"mapping rooms 1 10{room_options}"],
        "loading": ["loading {data}/driving/nuscenes"],
        "scores": ["official_scores {data}/driving"],
        "recordings": ["recording_scaling"],
        "planning": ["planning 1 10 {data}/indoor/hololens"],
        "ros2": ["ros2 {data}/indoor/rgbd_dataset_freiburg1_rpy semantics=none"],
        "commands": ["commands predict windows eval causal map first_map demo"],
    }


def run_command(command, environment):
    """Run one command line, and return its outcome: passed, FAILED, or skipped with the reason."""
    module_name, *templates = command.split()
    data_directory = environment.get(DATA_VARIABLE, f"${DATA_VARIABLE}")
    arguments = [template.format(data=data_directory) for template in templates]
    for template, argument in zip(templates, arguments, strict=True):
        if template.startswith("{data}") and not Path(argument).exists():
            return f"skipped: {argument} does not exist"
    python_arguments = ["-m", f"benchmarks.{module_name}", *arguments]
    print(f"\n$ python {shlex.join(python_arguments)}", flush=True)
    status = subprocess.run([sys.executable, *python_arguments], env=environment, check=False).returncode
    return f"FAILED with status {status}" if status else "passed"


def main(arguments=None):
    names = list(get_commands(HAS_GPU))
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--cpu", action="store_true", help="do not use the GPU")
    parser.add_argument("--list", action="store_true", help="print the commands, which take further options")
    options = parser.parse_args(arguments)
    if unknown_names := set(options.names) - set(names):
        parser.error(f"unknown benchmark '{unknown_names.pop()}'; choose from {', '.join(names)}")
    commands = get_commands(HAS_GPU and not options.cpu)
    selected = [(name, command) for name in options.names or names for command in commands[name]]
    if options.list:
        for name, command in selected:
            print(f"{name:14}python -m benchmarks.{command.format(data=f'${DATA_VARIABLE}')}")
        return 0
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if options.cpu else {})
    outcomes = []
    for name, command in selected:
        start = time.perf_counter()
        outcome = run_command(command, environment)
        outcomes.append((name, outcome, time.perf_counter() - start))
    print("\n" + "\n".join(f"{name:14}{seconds:5.0f} s  {outcome}" for name, outcome, seconds in outcomes))
    return int(any(outcome.startswith("FAILED") for _, outcome, _ in outcomes))


if __name__ == "__main__":
    sys.exit(main())
