"""The local and Slurm launchers, with real job processes that run a fake command."""

import os
import signal
import subprocess
import sys

import pytest

from scene4d.experiments.launch import job, local, slurm
from scene4d.utils import signals
from tests.support.commands import start_process, wait_for_exit, wait_until
from tests.support.fake_commands import run_sweep
from tests.support.in_process import get_error_message

# Records its start, waits until `barrier_count` jobs have started, and exits with status 0 before it has finished if
# its directory has a `.fails` file beside it.
FAKE_JOB = """
import os, sys, time
from scene4d.experiments.launch import job
from scene4d.utils.threads import CORE_COUNT

def run_command(config, directory):
    with (directory / "starts").open("a") as file:
        print(os.environ.get("CUDA_VISIBLE_DEVICES"), file=file)
    print("cores", CORE_COUNT, os.environ.get("OMP_NUM_THREADS"))
    deadline = time.monotonic() + 120
    while len(list(directory.parent.glob("*/starts"))) < barrier_count:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    if (directory.parent / f"{directory.name}.fails").exists():
        os._exit(0)

barrier_count = int(sys.argv.pop())
job.run_command = run_command
job.main()
"""


def use_fake_job(monkeypatch, barrier_count=1):
    monkeypatch.setattr(
        job, "get_job_arguments", lambda directory: [sys.executable, "-c", FAKE_JOB, str(directory), str(barrier_count)]
    )


def read_starts(root):
    """Return CUDA_VISIBLE_DEVICES at each start, by job name."""
    return {path.parent.name: path.read_text().split() for path in sorted(root.glob("*/starts"))}


def test_failed_job_stops_no_other_and_is_the_only_one_to_run_again(tmp_path, monkeypatch, capsys):
    use_fake_job(monkeypatch)
    failure_marker = tmp_path / "seed=0.fails"
    failure_marker.touch()
    assert run_sweep("train", "seed=0,1", out=tmp_path) == 1
    assert f"failed: {tmp_path / 'seed=0'}" in capsys.readouterr().out

    failure_marker.unlink()
    assert run_sweep("train", "seed=0,1", "launcher.jobs=2", out=tmp_path) == 0
    assert [len(starts) for starts in read_starts(tmp_path).values()] == [2, 1]
    assert "another config" in run_sweep("train", "seed=0,1", "tasks=det", out=tmp_path)


def test_concurrent_jobs_get_disjoint_gpus_and_share_the_cores(tmp_path, monkeypatch):
    use_fake_job(monkeypatch, barrier_count=2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,5,6,7")
    monkeypatch.setattr(local, "CORE_COUNT", 65)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    assert run_sweep("train", "seed=0,1,2", "trainer.devices=2", "launcher.gpus=[0,1,3,4]", out=tmp_path) == 0

    first, second, third = read_starts(tmp_path).values()
    assert (first, second) == (["2,3"], ["6,7"])
    assert third in (first, second)
    assert [path.read_text() for path in tmp_path.glob("*/job.log")] == ["cores 32 32\n"] * 3


def test_jobs_import_what_a_single_run_imports(tmp_path, monkeypatch, capfd):
    (tmp_path / "filelock.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])  # as under the `scene4d` script

    assert run_sweep("table", "sweep=choice(absent)", out=tmp_path / "sweep") == 1

    assert "absent is not the directory of a sweep" in capfd.readouterr().err
    monkeypatch.syspath_prepend(tmp_path)  # as under `python -m scene4d`
    assert str(tmp_path) in job.get_import_variables()["PYTHONPATH"].split(os.pathsep)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["launcher.gpus=[0]", "trainer.devices=2"], "needs 2 GPUs"),
        (["launcher.gpus=[0,0]"], "launcher.gpus must be a list of distinct GPU indices, got [0, 0]"),
        (["launcher.gpus=[2]"], "exceeds the 2 GPUs"),
        (["launcher.gpus=4"], "launcher.gpus must be a list"),
        (["launcher.jobs=0"], "launcher.jobs must be greater than 0"),
        (["+launcher.partition=a"], "Unknown key 'launcher.partition'"),
        (["launcher.jobs=1,2"], "one launcher"),
        (["launcher=slrum"], "Did you mean slurm"),
    ],
)
def test_invalid_launcher_setting_writes_nothing(overrides, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert expected in run_sweep("train", "seed=0,1", *overrides, out=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("signal_name", "expected_status"), [("SIGTERM", 1), ("SIGHUP", 1), ("SIGINT", 130)])
def test_signal_to_sweep_stops_its_job_and_starts_no_other(tmp_path, signal_name, expected_status):
    script = f"""
import signal, sys
from scene4d import cli
from scene4d.experiments.launch import job
signal.signal(signal.{signal_name}, signal.SIG_DFL)  # the test runner may ignore it
job.get_job_arguments = lambda directory: [sys.executable, "-c", {FAKE_JOB!r}, str(directory), "9"]
cli.main()
"""
    process = start_process(sys.executable, "-c", script, "train", "-m", "seed=0,1", f"out={tmp_path}")
    wait_until(lambda: read_starts(tmp_path), process)

    process.send_signal(signal.Signals[signal_name])

    assert f"The same command with out={tmp_path / 'seed=0'} resumes" in wait_for_exit(process, status=expected_status)
    assert list(read_starts(tmp_path)) == ["seed=0"]


@pytest.fixture
def fake_slurm(tmp_path, monkeypatch):
    """A directory of Slurm commands: sbatch keeps each script, and squeue consumes one line of the file `queued`."""
    scripts = {
        "sbatch": 'echo >> "$HERE/n"; n=$(grep -c "" "$HERE/n"); cp "$1" "$HERE/$n.sh"; echo "Submitted batch job $n"',
        "squeue": 'head -1 "$HERE/queued"; tail -n +2 "$HERE/queued" > "$HERE/rest"; mv "$HERE/rest" "$HERE/queued"',
        "scontrol": 'echo "$@" >> "$HERE/controlled"',
        "srun": 'echo "$PYTHONSAFEPATH" "$@"',
    }
    directory = tmp_path / "bin"
    directory.mkdir()
    (directory / "queued").touch()
    for name, line in scripts.items():
        (directory / name).write_text(f"#!/bin/sh\nHERE='{directory}'\n{line}\n")
        (directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "_POLL_INTERVAL_S", 0)
    return directory


def test_slurm_gets_one_task_per_rank_and_no_job_twice(fake_slurm, tmp_path):
    overrides = ["seed=0,1", "trainer.devices=4", "trainer.num_nodes=2", "launcher=slurm", "+launcher.sbatch.nice=5"]
    assert run_sweep("train", *overrides, out=tmp_path / "sweep") == 1  # the jobs left the queue unfinished
    script = (fake_slurm / "1.sh").read_text()
    for option in ("nodes=2", "ntasks-per-node=4", "gpus-per-node=4", "requeue", "signal=USR2@120", "nice=5"):
        assert f"#SBATCH --{option}\n" in script

    (fake_slurm / "queued").write_text("1\n1\n1\n")
    run_sweep("train", *overrides, out=tmp_path / "sweep")

    assert [path.read_text() for path in sorted(tmp_path.glob("sweep/*/slurm/job_id"))] == ["1", "3"]
    assert not (fake_slurm / "queued").read_text()  # the launcher waited for job 1


@pytest.mark.parametrize("override", ["launcher.cpus_per_task=6", "+launcher.sbatch.cpus-per-task=6"])
def test_srun_gets_cpus_per_task_and_script_holds_no_secret(fake_slurm, tmp_path, monkeypatch, override):
    monkeypatch.setenv("API_TOKEN", "0123456789abcdef")
    setup = "launcher.setup=['echo ${oc.env:API_TOKEN}']"
    get_error_message("train", "launcher=slurm", override, setup, f"out={tmp_path / 'run'}")

    output = subprocess.run(["bash", fake_slurm / "1.sh"], capture_output=True, text=True, check=True).stdout

    token, safe_path, *srun_arguments = output.split()
    assert "--cpus-per-task=6" in srun_arguments
    assert safe_path == "1"
    assert token == "0123456789abcdef"
    assert token not in (fake_slurm / "1.sh").read_text()


def test_config_of_pending_slurm_job_is_not_replaced(fake_slurm, tmp_path):
    get_error_message("train", "launcher=slurm", f"out={tmp_path / 'run'}")
    config_text = (tmp_path / "run/config.yaml").read_text()
    (fake_slurm / "queued").write_text("1\n")

    assert "A queued Slurm job uses" in get_error_message("train", "seed=1", f"out={tmp_path / 'run'}")
    assert (tmp_path / "run/config.yaml").read_text() == config_text


@pytest.mark.parametrize(("restart_count", "expected_calls"), [(0, ["requeue 7\n"]), (3, [])])
def test_job_requeues_itself_at_time_limit(restart_count, expected_calls, fake_slurm, tmp_path, monkeypatch):
    get_error_message("train", "launcher=slurm", f"out={tmp_path / 'run'}")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", str(restart_count))
    monkeypatch.setattr(job, "run_command", lambda *_: signal.raise_signal(signals.TIME_LIMIT_SIGNAL))

    with pytest.raises(SystemExit, match="Stopped"):
        slurm.run_task(tmp_path / "run", max_requeues=3)

    signal.signal(signals.TIME_LIMIT_SIGNAL, signal.SIG_DFL)
    assert [path.read_text() for path in fake_slurm.glob("controlled")] == expected_calls
