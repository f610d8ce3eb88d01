"""Hyperparameter search, on an objective whose optimum is known."""

import math

import pytest
import yaml

from scene4d.cli import main
from scene4d.experiments.launch import local
from scene4d.io.files import read_json
from scene4d.report.page import write_report
from scene4d.utils.errors import UserError
from scene4d.utils.signals import RunStopped
from tests.support.fake_commands import run_jobs_in_process, run_sweep

LEARNING_RATE = "stage.learning_rate=tag(log,interval(1e-6,1))"
TPE = ("search=tpe", "search.metric=depth/abs_rel")


def compute_distance_to_optimum(config, directory):
    distance = abs(math.log10(config["stage"]["learning_rate"]) + 2)  # in decades from 0.01
    return {"depth/abs_rel": distance, "occupancy/iou": -distance}


def read_stage_values(root, key):
    return [yaml.safe_load(path.read_text())["stage"][key] for path in sorted(root.glob("trial_*/config.yaml"))]


@pytest.mark.parametrize("metric", ["depth/abs_rel", "occupancy/iou"])
def test_tpe_concentrates_on_the_optimum_in_either_direction(fake_command, tmp_path, capsys, metric):
    fake_command.compute_metrics = compute_distance_to_optimum

    assert run_sweep("train", LEARNING_RATE, "search=tpe", f"search.metric={metric}", out=tmp_path) == 0

    distances = [abs(math.log10(rate) + 2) for rate in read_stage_values(tmp_path, "learning_rate")]
    assert len(distances) == 20
    assert sorted(distances[10:])[5] < 0.75  # the median of log-uniform samples is 1.5
    best_directory = tmp_path / f"trial_{distances.index(min(distances)):03d}"
    assert read_json(tmp_path / "search.json")["best"]["directory"] == str(best_directory)
    assert f"Best: {best_directory}" in capsys.readouterr().out


def test_interrupted_search_resumes_and_extends_to_the_same_trials(fake_command, tmp_path, monkeypatch):
    fake_command.compute_metrics = compute_distance_to_optimum
    assert run_sweep("train", LEARNING_RATE, *TPE, "search.trials=4", out=tmp_path / "uninterrupted") == 0

    def stop_at_second_trial(jobs, launcher):
        if tmp_path / "resumed/trial_001" in jobs:
            raise RunStopped
        run_jobs_in_process(jobs, launcher)

    with monkeypatch.context() as patch:
        patch.setattr(local, "run_jobs", stop_at_second_trial)
        assert "resumes" in run_sweep("train", LEARNING_RATE, *TPE, "search.trials=3", out=tmp_path / "resumed")
    assert run_sweep("train", LEARNING_RATE, *TPE, "search.trials=4", out=tmp_path / "resumed") == 0

    rates = read_stage_values(tmp_path / "resumed", "learning_rate")
    assert rates == read_stage_values(tmp_path / "uninterrupted", "learning_rate")
    assert len(set(rates)) == 4
    assert len(fake_command.directories) == 8
    for changed_override in ("stage.window=2,3", "stage.window=2"):
        assert "Choose another out=" in run_sweep(
            "train", LEARNING_RATE, changed_override, *TPE, out=tmp_path / "resumed"
        )


def test_interval_alone_samples_every_kind_of_sweep_and_makes_a_table(fake_command, tmp_path, capsys):
    sweeps = ("stage.window=int(interval(2,4))", "stage.steps=range(10,40,10)", "stage.encoder_rate=interval(0,1)")
    root = tmp_path / "search"
    assert run_sweep("train", *sweeps, "tasks=geo,det", "search.trials=8", "search.parallel=4", out=root) == 0

    assert set(read_stage_values(root, "window")) == {2, 3, 4}
    assert set(read_stage_values(root, "steps")) <= {10, 20, 30}
    assert len({rate for rate in read_stage_values(root, "encoder_rate") if 0 < rate < 1}) == 8
    capsys.readouterr()
    main(["table", f"sweep={root}", f"out={tmp_path / 'table'}"])
    assert capsys.readouterr().out.count("| 1 run") == 8


def test_invalid_proposals_are_replaced_with_a_warning(fake_command, tmp_path, capsys):
    assert run_sweep("train", "stage.window=int(interval(-5,2))", "search.trials=3", out=tmp_path) == 0
    assert set(read_stage_values(tmp_path, "window")) <= {1, 2}
    assert "stage.window must be greater than 0" in capsys.readouterr().err


def test_failed_trial_is_reported_and_retried(fake_command, tmp_path):
    def fail_first_trial(config, directory):
        if directory.name == "trial_000":
            raise UserError("The loss is NaN.")
        return compute_distance_to_optimum(config, directory)

    fake_command.compute_metrics = fail_first_trial
    assert run_sweep("train", LEARNING_RATE, *TPE, "search.trials=2", out=tmp_path) == 1
    assert read_json(tmp_path / "search.json")["best"]["directory"].endswith("trial_001")
    fake_command.compute_metrics = compute_distance_to_optimum
    assert run_sweep("train", LEARNING_RATE, *TPE, "search.trials=2", out=tmp_path) == 0
    assert [directory.name for directory in fake_command.directories] == ["trial_000", "trial_001", "trial_000"]


def test_search_whose_trials_all_fail_stops_early(fake_command, tmp_path):
    def fail(config, directory):
        raise UserError("No data.")

    fake_command.compute_metrics = fail
    assert run_sweep("train", LEARNING_RATE, *TPE, out=tmp_path) == 1
    assert len(fake_command.directories) == 3


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([LEARNING_RATE, "search=tpe"], "needs search.metric"),
        (
            [LEARNING_RATE, *TPE, "search.metric=depth/abs_rell", "search.direction=minimize"],
            "Did you mean depth/abs_rel",
        ),
        ([LEARNING_RATE, "search.trials=0"], "search.trials must be"),
        (["search=random"], "an override to sample"),
        (["stage.learning_rate=tag(log,interval(0,1))"], "positive with tag(log)"),
        (["stage.learning_rat=interval(0,1)"], "Did you mean stage.learning_rate"),
        (["experiment=tables/tasks", LEARNING_RATE], "table recipe"),
    ],
)
def test_invalid_search_is_refused(fake_command, tmp_path, overrides, expected):
    assert expected in run_sweep("train", *overrides, out=tmp_path)


def test_each_trial_is_an_offline_wandb_run_in_the_group_of_its_search(fake_command, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb_home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    logged_runs = []

    def record_wandb_run(config, directory):
        write_report(directory, "Trial", {}, {}, {})
        assert wandb.run.offline
        logged_runs.append((wandb.run.group, wandb.run.name, wandb.run.config["stage"]["learning_rate"]))
        return compute_distance_to_optimum(config, directory)

    fake_command.compute_metrics = record_wandb_run
    root = tmp_path / "rates"
    try:
        status = run_sweep(
            "train", LEARNING_RATE, *TPE, "search.trials=2", "logger=wandb", "logger.offline=true", out=root
        )
    finally:
        wandb.teardown()

    assert status == 0
    rates = read_stage_values(root, "learning_rate")
    assert logged_runs == [("rates", "trial_000", rates[0]), ("rates", "trial_001", rates[1])]
    wandb_files = list(root.glob("trial_*/wandb/offline-run-*/run-*.wandb"))
    assert [b"depth/abs_rel" in path.read_bytes() for path in wandb_files] == [True, True]
