"""The CPU time of a recording's input checks, beside that of a whole `scene4d map` process.

python -m benchmarks.input_checks RECORDING [OVERRIDE ...]
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time

from scene4d.datamodules.indoor.checks.recording_check import check_recording
from scene4d.datamodules.indoor.recordings import open_recording


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording")
    parser.add_argument("overrides", nargs="*", help="of scene4d map")
    arguments = parser.parse_args()

    recording = open_recording(arguments.recording, check=False)
    start_time = time.process_time()
    report = check_recording(recording).check_report
    check_seconds = time.process_time() - start_time

    with tempfile.TemporaryDirectory() as output_directory:
        overrides = [f"input={arguments.recording}", f"out={output_directory}", *arguments.overrides]
        subprocess.run([sys.executable, "-m", "scene4d", "map", *overrides], check=True, capture_output=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    run_seconds = usage.ru_utime + usage.ru_stime

    print(f"{recording.layout}. {report.format_summary()}")
    print(f"Checks: {check_seconds:.2f} of {run_seconds:.1f} CPU-seconds ({check_seconds / run_seconds:.1%})")


if __name__ == "__main__":
    main()
