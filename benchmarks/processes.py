"""Running a command of some checkout as a whole process, while sampling its memory and the GPU's utilisation."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SAMPLE_INTERVAL_S = 0.25


class Sample(NamedTuple):
    time: float  # as of `time.time`
    memory_bytes: int  # proportional set size of the process and its descendants, without mapped files
    gpu_percent: float | None


class ProcessResult(NamedTuple):
    start_time: float
    seconds: float
    cpu_seconds: float
    samples: list[Sample]
    output: str


def run_python(checkout, arguments, working_directory=None, **variables):
    """Run Python with `checkout` first on the import path. Raise `CalledProcessError` if it fails."""
    import_path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": import_path} | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, *map(str, arguments)]
    samples = []
    with tempfile.TemporaryFile("w+") as log:
        start_time = time.time()
        options = {"cwd": working_directory or checkout, "env": environment, "stdout": log, "stderr": log}
        process = subprocess.Popen(command, **options)
        while not (status := os.wait4(process.pid, os.WNOHANG))[0]:
            samples.append(Sample(time.time(), _read_memory_bytes(process.pid), _read_gpu_percent()))
            time.sleep(_SAMPLE_INTERVAL_S)
        seconds = time.time() - start_time
        log.seek(0)
        output = log.read()
    _, wait_status, usage = status
    process.returncode = os.waitstatus_to_exitcode(wait_status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command, output)
    return ProcessResult(start_time, seconds, usage.ru_utime + usage.ru_stime, samples, output)


def _read_memory_bytes(process_id):
    total = 0
    with suppress(OSError):  # the process has ended, or this is not Linux
        directory = Path("/proc", str(process_id))
        for line in (directory / "smaps_rollup").read_text().splitlines():
            if line.startswith(("Pss_Anon:", "Pss_Shmem:")):
                total += 1024 * int(line.split()[1])
        for path in directory.glob("task/*/children"):
            total += sum(_read_memory_bytes(child_id) for child_id in path.read_text().split())
    return total


def _read_gpu_percent():
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    value = subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()
    return float(value) if value.isdecimal() else None
