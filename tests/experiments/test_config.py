"""Composing and validating configs from overrides and from the user's own files."""

import dataclasses
import inspect
import logging
import pkgutil
import subprocess
import sys
from contextlib import suppress

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_lightning import Trainer

from scene4d.cli import main
from scene4d.experiments.config.composition import compose_jobs
from scene4d.experiments.config.groups import CONFIG_DIRECTORY, get_command_summaries
from scene4d.experiments.config.instantiate import instantiate_target
from scene4d.experiments.config.migration import MOVED_TARGETS
from scene4d.experiments.config.reference import format_reference
from scene4d.f4d.config import ModelConfig
from scene4d.f4d.losses.weights import LossWeights
from scene4d.utils.errors import UserError
from tests.support.in_process import get_error_message

RELEASED_TARGETS = """
    datamodules.driving.folder.source.RigFolder datamodules.driving.nuscenes.source.NuScenes
    datamodules.driving.pai.source.PhysicalAI datamodules.driving.waymo.source.Waymo datamodules.generated.room.Rooms
    datamodules.generated.street.Streets datamodules.indoor.benchmarks.OccupancyBenchmark
    f4d.monocular.MonocularPredictor f4d.tracking.tracker.Tracker freeocc.Segmenter freeocc.projection.rules.Paper
    freeocc.projection.rules.Released freeocc.projection.rules.Widened freeocc.semantics.pooled.PooledSemantics
    freeocc.semantics.saved.LabelImages freeocc.semantics.saved.SavedFeatures freeocc.semantics.trident.Trident
    freeocc.slam.feed_forward.FeedForwardSlam freeocc.slam.given.GivenPoses freeocc.slam.saved.DroidRun
    freeocc.slam.saved.Mast3rRun freeocc.slam.system.KeyframeSlam freeocc.update.AnchoredUpdate
"""


def compose_config(*overrides, command="train", config_dir=None):
    return compose_jobs(command, overrides, config_dir=config_dir)[0].config


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("train trainer.max_step=3", "Did you mean trainer.max_steps"),
        ("train model=smal", "Did you mean small"),
        ("train task=geo", "Unknown setting 'task'"),
        ("train trainer.max_steps=many", "trainer.max_steps must be an integer, got 'many'"),
        ("train data.frames=many", "data.frames must be a number, got 'many'"),
        ("train model.semantics=maybe", "model.semantics must be true or false"),
        ("train tasks=geo,det", "add -m"),
        ("train -m seed=range(0,0)", "has no values"),
        ("train -m seed=range(200) data.seed=range(200)", "at most 10000 jobs"),
        ("train tiny", "key=value"),
        ("train data=nuscenes", "needs data.root="),
        ("train loader=3", "loader.NAME"),
        ("train +verb=eval", "cannot be set"),
        ("train +ckpt_pth=x", "Unknown key 'ckpt_pth'"),
        ("train +loader.shuffle=true", "Unknown key 'loader.shuffle'"),
        ("train ~seed", "seed is missing"),
        ("train ~seed=1", "its value is 0"),
        ("eval checkpoint=x +ckpt_path=y", "Unknown key 'ckpt_path'"),
        ("eval checkpoint=x +optimizer=sgd", "optimizer"),
        ("eval checkpoint=x slam=given", "slam has no effect"),
        ("map input=x model=small", "no config group 'model'"),
        ("map", "needs input="),
        ("view run=x launcher=slurm", "launcher has no effect"),
    ],
)
def test_invalid_override_is_named(arguments, expected, tmp_path, monkeypatch, fake_command):
    monkeypatch.chdir(tmp_path)
    assert expected in get_error_message(*arguments.split())
    assert not list(tmp_path.iterdir())


def test_help_and_validation_of_every_command_import_no_numerical_library():
    script = """
import contextlib, sys
from scene4d.cli import main
from scene4d.experiments.config.groups import CONFIG_DIRECTORY, get_command_summaries
command_lines = [["--help"], ["map", "input=x", "typo=1"], ["eval", "experiment=tables/freeocc_gap", "--cfg", "job"]]
for command in get_command_summaries():
    command_lines += [[command, "--help"], [command, "launcher=slurm", "--cfg", "job"]]
for arguments in command_lines:
    with contextlib.suppress(SystemExit):
        main(arguments)
sys.exit(" ".join({"torch", "pytorch_lightning", "numba", "numpy", "wandb", "optuna"} & set(sys.modules)) or 0)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("command", get_command_summaries())
def test_every_command_has_help_and_prints_its_config(command, capsys):
    main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: scene4d {command}")
    main([command, "--cfg", "job"])
    assert yaml.safe_load(capsys.readouterr().out)["verb"] == command


def test_resolve_prints_environment_values_and_package_selects_a_key(monkeypatch, capsys):
    monkeypatch.setenv("LENS", "ftheta")
    for options, expected in (([], "${oc.env:LENS}"), (["--resolve"], "ftheta")):
        main(
            ["train", "data.lens=${oc.env:LENS}", "seed=3", "data.seed=${seed}", "--cfg", "job", "-p", "data", *options]
        )
        printed = yaml.safe_load(capsys.readouterr().out)
        assert (printed["lens"], printed["seed"]) == (expected, 3)


def test_tilde_deletes_key_so_that_its_default_or_null_applies():
    config = compose_config("~data.frames", "~data.lens=pinhole", "~trainer.gradient_clip_val", "~experiment")
    assert not {"frames", "lens"} & config["data"].keys()
    assert "gradient_clip_val" not in config["trainer"]
    assert compose_jobs("table", ["sweep=x", "~metrics"])[0].command_config.metrics is None


@settings(max_examples=12)
@given(
    st.sampled_from(["2024_01_02", "sofa,chair", "é (1)/a b", "${oops}", "[x", "a=b", "1e3", "C:\\x\\", "\\${a}"])
    | st.text(min_size=1)
)
def test_paths_and_text_stay_as_typed(text):
    if text not in ("null", "???"):
        assert compose_config(f"sweep={text}", command="table")["sweep"] == text


@pytest.mark.parametrize("text", ["sofa,chair", "${oc.env:HOME}", "\\${a}", "a\\\\${b}\\", "\\???"])
def test_query_text_stays_as_typed(text):
    job = compose_jobs("query", ["map=a", f"text={text}"])[0]
    assert job.config["text"] == job.public_config["text"] == text


def test_sweep_splits_choices_but_not_commas_in_text():
    jobs = compose_jobs("train", ["tasks=geo,det", "checkpoint=choice('a b',c)", "out=x,y"], multirun=True)
    assert [(job.config["tasks"], job.config["checkpoint"], job.config["out"]) for job in jobs] == [
        ([task], checkpoint, "x,y") for task in ("geo", "det") for checkpoint in ("a b", "c")
    ]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("seed=range(1,6,2)", [1, 3, 5]),
        ("stage.encoder_rate=range(0,1,0.25)", [0, 0.25, 0.5, 0.75]),
        ("seed=sort(2,0,1)", [0, 1, 2]),
        ("tasks=glob(geo_*,exclude=*occ)", ["geo_det"]),
        ("model.image_size=[28,56],[56,56]", [[28, 56], [56, 56]]),
    ],
)
def test_sweep_functions_enumerate_their_values(override, expected):
    assert [job.swept_overrides[0].value for job in compose_jobs("train", [override], multirun=True)] == expected


@settings(max_examples=40)
@given(
    st.sampled_from(["voxel_size", "+voxel_size", "~format", "+a.b", "+map.x", "launcher", "launcher.jobs", "@", ""]),
    st.lists(st.sampled_from([*"[]{}(),:'\\$.1a ", "${", "null", "range", "choice", "glob", "???"]), max_size=5),
    st.booleans(),
)
def test_any_override_is_composed_or_refused(key, tokens, multirun):
    with suppress(UserError):
        assert compose_jobs("query", ["map=a", "text=b", f"{key}={''.join(tokens)}"], multirun)


@pytest.mark.parametrize(
    "header",
    [
        "# @package _global_\n",
        "# My recipe\n# @package _global_\n",
        "---\n# @package _global_\n",
        "\ufeff#@package _global_  # top level\r\n",
        "# long comment\n" * 50 + "# @package _global_\n",
        "",
    ],
)
def test_recipe_is_applied_whatever_its_header(write_user_config, header):
    content = "defaults: [{override /tasks: det}]\nseed: 7\nstage: {learning_rate: 1e-3}\n"
    config = compose_config("experiment=mine", config_dir=write_user_config("experiment/mine.yaml", header + content))
    assert (config["seed"], config["stage"]["learning_rate"], config["tasks"]) == (7, 1e-3, ["det"])


def test_recipe_may_define_variables_and_launcher_settings_for_any_command(write_user_config):
    content = "size: 0.04\nvoxel_size: ${size}\nlauncher: {jobs: 2}\n"
    directory = write_user_config("experiment/fine.yaml", content)
    (job,) = compose_jobs("map", ["input=room", "experiment=fine"], config_dir=directory)
    assert (job.config["voxel_size"], job.launcher.jobs) == (0.04, 2)

    write_user_config("experiment/cluster.yaml", "defaults: [{override /launcher: slurm}]\nlauncher: {time: 5}\n")
    (job,) = compose_jobs("train", ["experiment=cluster"], config_dir=directory)
    assert (job.launcher.name, job.launcher.time) == ("slurm", 5)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("sed: 1", "Unknown key 'sed'. Did you mean seed?"),
        ("stage: {learnig_rate: 1.0}", "Did you mean stage.learning_rate?"),
        ("stage.steps: 5", "Unknown key 'stage.steps'"),
        ("# @package _group_\nseed: 1", "Unknown key"),
        ("seed: 1\nseed: 2", "duplicate key seed"),
        ("seed: 1\n---\nseed: 2", "not valid YAML"),
        ("", "is empty"),
        ("- seed", "must be a mapping"),
        ("hydra: {run: {dir: x}}", "'hydra' has no effect"),
        ("defaults: [{override /model: smal}]", "model/smal"),
    ],
)
def test_mistake_in_recipe_is_refused(write_user_config, content, expected):
    directory = write_user_config("experiment/mine.yaml", content)
    assert expected in get_error_message("train", "--config-dir", directory, "experiment=mine", "--cfg", "job")


def test_target_arguments_are_validated_against_signature():
    node = {"_target_": "scene4d.experiments.config.composition.compose_jobs", "_partial_": True}
    assert instantiate_target(node | {"multirun": True}).keywords == {"multirun": True}
    with pytest.raises(UserError, match="multirun must be true or false, got 'often'"):
        instantiate_target(node | {"multirun": "often"})
    with pytest.raises(UserError, match="unexpected keyword argument 'speed'"):
        instantiate_target(node | {"speed": 1})


@pytest.mark.parametrize("name", [f"scene4d.{name}" for name in RELEASED_TARGETS.split()])
def test_every_released_target_can_be_imported_after_migration(name):
    assert inspect.isclass(pkgutil.resolve_name(MOVED_TARGETS.get(name, name)))


def test_log_level_filters_records_and_traceback_is_optional(fake_command, tmp_path, capsys):
    def log_and_fail(config, directory):
        for level in (logging.DEBUG, logging.INFO, logging.WARNING):
            logging.getLogger("scene4d.fake").log(level, "record %d", level)
        raise UserError("No data.")

    fake_command.compute_metrics = log_and_fail
    stderr = {}
    for option in ("--log-level=debug", "--log-level=warning", "--traceback", "seed=0"):
        assert get_error_message("train", option, f"out={tmp_path}") == "error: No data."
        stderr[option] = capsys.readouterr().err

    assert stderr["--log-level=debug"] == "debug: record 10\nrecord 20\nwarning: record 30\n"
    assert stderr["--log-level=warning"] == "warning: record 30\n"
    assert stderr["seed=0"] == "record 20\nwarning: record 30\n"
    assert "in log_and_fail" in stderr["--traceback"]


def test_config_reference_is_current():
    page = (CONFIG_DIRECTORY.parents[1] / "docs/reference/config.md").read_text(encoding="utf-8")
    advice = "Run: python -m scene4d.experiments.config.reference > docs/reference/config.md"
    assert page.splitlines() == format_reference().splitlines(), advice
    assert "| `markdown` or `csv` or `latex` | `format` |" in page


def test_configs_match_what_they_configure():
    paper = compose_config("model=paper")
    assert set(paper["trainer"]) == set(inspect.signature(Trainer).parameters)
    assert ModelConfig.from_dict(paper["model"]) == ModelConfig()
    assert {field.name for field in dataclasses.fields(ModelConfig)} <= set(paper["model"])
    assert paper["loss"] == dataclasses.asdict(LossWeights())
    schedule = [
        (stage["window"], round(30 * stage["max_stride"]), stage["learning_rate"], stage["encoder_rate"])
        for stage in compose_config("stage=all")["stage"].values()
    ]
    assert schedule == [(4, 8, 3e-4, 0.1), (8, 16, 3e-4, 0), (8, 16, 1e-4, 0), (8, 16, 1e-5, 0)]
