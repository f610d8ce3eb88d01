import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import kernel_speed
from benchmarks.kernels.case import BenchmarkCase, MinimumWork
from benchmarks.timing import Timing


@pytest.mark.parametrize(
    ("run_scene4d", "run_peer", "should_pass"),
    [
        pytest.param(lambda: 0.0, lambda: 1 / 0, True, id="peer raises"),
        pytest.param(lambda: 0.2, lambda: 0.0, False, id="error too large"),
        pytest.param(lambda: torch.nan, lambda: 0.0, False, id="NaN"),
        pytest.param(lambda: 1 / 0, lambda: 0.0, False, id="scene4d raises"),
    ],
)
def test_only_scene4d_errors_fail_a_case(run_scene4d, run_peer, should_pass, monkeypatch):
    monkeypatch.setattr(kernel_speed, "measure_call", lambda function: Timing(function(), 1, 1, 1))
    monkeypatch.setattr(kernel_speed, "print_roofline", lambda *_: None)
    case = BenchmarkCase({"scene4d": run_scene4d, "peer": run_peer}, abs, 0.1, MinimumWork(1, 1))
    assert kernel_speed.run_case(case, profile=False) == should_pass


def test_failure_sets_the_exit_status_and_missing_data_is_named(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("SCENE4D_TEST_DATA", str(tmp_path))
    commands = {"failing": ["missing_module"], "real": ["loading {data}/x"]}
    monkeypatch.setattr(command, "get_commands", lambda use_gpu: commands)
    assert command.main(["real"]) == 0
    assert f"skipped: {tmp_path}/x does not exist" in capsys.readouterr().out
    assert command.main([]) == 1
