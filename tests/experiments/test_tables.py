"""Table recipes, and the tables of sweeps."""

import csv
import json
from contextlib import suppress

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from scene4d.cli import main
from scene4d.experiments import builders
from scene4d.experiments.config.composition import compose_jobs, format_yaml
from scene4d.experiments.config.groups import CONFIG_DIRECTORY, ConfigGroups
from scene4d.experiments.config.recipes import make_job_specs
from scene4d.experiments.launch import local
from scene4d.experiments.tables import collect_table
from scene4d.report.tables import FORMATS, Cell, Row, Table, format_csv, format_latex, format_markdown
from scene4d.utils.errors import UserError
from tests.support.damage import corrupt_bytes, mutate_tree
from tests.support.fake_commands import run_jobs_in_process, run_sweep
from tests.support.in_process import get_error_message

RECIPE_PATHS = sorted((CONFIG_DIRECTORY / "experiment/tables").glob("[!_]*.yaml"))
RECIPES = {path.stem: yaml.safe_load(path.read_bytes()) for path in RECIPE_PATHS}
USER_RECIPE = """
title: Mine
verb: train
generated: training
set: [seed=0]
paper: [stage.steps=5]
differs: [a shorter training]
notes: [A note.]
columns: {mAP %: detection/mAP}
rows:
  3: {label: three layers, set: [model.layers=3], published: {mAP %: "60.90"}}
  other: {set: [], needs: checkpoint}
"""


@pytest.fixture
def fake_detector(fake_command):
    """Its mAP is 0.4 + seed / 10, and a job whose name starts with `occ` fails."""

    def compute_metrics(config, directory):
        if directory.name.startswith("occ"):
            raise UserError("No labels.")
        return {"detection/mAP": 0.4 + config.get("seed", 0) / 10, "baseline_detection/mAP": 0.01, "occupancy/iou": 0.5}

    fake_command.compute_metrics = compute_metrics
    return fake_command


def run_recipe(name, root, *overrides):
    return run_sweep(RECIPES[name]["verb"], f"experiment=tables/{name}", *overrides, out=root)


def read_cells(directory):
    lines = csv.DictReader((directory / "table.csv").read_text(encoding="utf-8").splitlines())
    return {(line["row"], line["metric"]): line for line in lines}


def summarise_rows(root):
    """Return the label, the status and the mean mAP of each row but the baseline."""
    rows = collect_table(root, ["detection/mAP"]).rows[:-1]
    return [(row.label, row.status, pytest.approx(row.cells[0].mean)) for row in rows]


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_composes_to_distinct_rows_and_is_documented(name):
    recipe = RECIPES[name]
    row_names = [row_name for row_name, row in recipe["rows"].items() if "set" in row]
    paths = ["data.root=data", "checkpoint=weights"] if recipe["generated"] != "rooms" else ["data.root=data"]
    selection = [f"experiment=tables/{name}", f"row={','.join(row_names)}"]

    paper_jobs = compose_jobs(recipe["verb"], [selection[0], f"row={row_names[-1]}", *paths], complete=False)
    small_jobs = compose_jobs(recipe["verb"], [*selection, "scale=small", *paths[1:]], complete=False)

    assert not any(".generated." in job.config["data"]["_target_"] for job in paper_jobs)
    assert all(".generated." in job.config["data"]["_target_"] for job in small_jobs)
    runnable_configs = [format_yaml(job.config) for job in small_jobs if "needs" not in recipe["rows"][job.spec.row]]
    assert len(set(runnable_configs)) == len(runnable_configs) > 0
    assert "???" not in "".join(runnable_configs)
    for row in recipe["rows"].values():
        assert all(float(text.removesuffix("†")) >= 0 for text in row.get("published", {}).values())
    assert f"`{name}`" in (CONFIG_DIRECTORY.parents[1] / "docs/guides/tables.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("geometry_ablation", ["row=baseline"]),
        ("tracker", ["row=velocity"]),
        ("freeocc_components", ["row=rgbd_neither", "slam=given", "data.frames=4", "data.width=64"]),
    ],
)
def test_each_kind_of_table_runs_on_generated_data(name, overrides, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "run_jobs", run_jobs_in_process)

    assert run_recipe(name, tmp_path, "scale=tiny", *overrides) == 0

    finished_cells = [cell for cell in read_cells(tmp_path).values() if cell["status"] == "1 run"]
    assert len(finished_cells) == len(RECIPES[name]["columns"])
    assert all(cell["mean"] and "generated" in cell["differs"] for cell in finished_cells), finished_cells


def test_table_has_means_deviations_published_figures_and_missing_rows(fake_detector, tmp_path, capsys):
    root = tmp_path / "sweep"
    assert run_recipe("tasks", root, "scale=tiny", "row=det") == 0  # seed 0 runs twice, and must count once
    assert run_recipe("tasks", root, "scale=tiny", "row=det,occ", "seed=0,1,2") == 1
    assert "another table or scale" in run_recipe("tasks", root, "scale=small", "row=geo")
    capsys.readouterr()

    main(["table", f"sweep={root}", "format=latex", f"out={tmp_path / 'table'}"])

    assert r"det \ddag{} &  &  &  & 50.00 $\pm$ 10.00 & 40.94 & " in capsys.readouterr().out
    cells = read_cells(tmp_path / "table")
    assert [cells[row, "mAP %"]["status"] for row in ("geo", "det", "occ")] == ["not run", "3 runs", "not finished"]
    assert [cells[row, "mAP %"]["published"] for row in ("geo_det_occ", "det_occ")] == ["42.14", ""]
    assert float(cells["ignoring the images", "mAP %"]["mean"]) == 1
    assert cells["det", "mAP %"]["protocol"] == "dataset: fake"


def test_changed_setting_makes_row_not_comparable(fake_detector, tmp_path):
    run_recipe("freeocc_replica", tmp_path, "row=mono", "data.root=absent", "trainer.devices=2")
    run_recipe("freeocc_replica", tmp_path, "row=rgbd", "data.root=absent", "data.scenes=[room0]")
    differences = [read_cells(tmp_path)[f"FreeOcc {mode}", "IoU %"]["differs"] for mode in ("monocular", "RGB-D")]
    assert differences == ["", "changed settings (data.scenes=[room0])"]


def test_table_of_plain_sweep_is_current_when_printed_again(fake_detector, tmp_path):
    root = tmp_path / "sweep"
    for seeds, expected_mean in (("seed=0,2", 0.5), ("seed=1,5", 0.6)):
        run_sweep("train", "tasks=geo,det", seeds, out=root)
        main(["table", f"sweep={root}", "metrics=[detection/mAP]", f"out={tmp_path / 'table'}"])
        means = {row: float(cell["mean"]) for (row, _), cell in read_cells(tmp_path / "table").items()}
        expected = {"tasks=geo": expected_mean, "tasks=det": expected_mean, "ignoring the images": 0.01}
        assert means == pytest.approx(expected)

    (root / "sweep.json").write_text(json.dumps({"version": 99}))
    for directory, expected in ((root, "newer scene4d"), (tmp_path / "table", "not the directory of a sweep")):
        assert expected in get_error_message("table", f"sweep={directory}", f"out={tmp_path / 'refused'}")


def test_seeds_added_after_workers_or_release_changed_join_one_row(fake_detector, tmp_path):
    run_sweep("train", "seed=0,1", out=tmp_path)
    (tmp_path / "seed=0/provenance.json").unlink()  # as release 0.1.0 wrote it, before a key was added
    config = yaml.safe_load((tmp_path / "seed=0/config.yaml").read_text())
    del config["augmentation"]["zoom"]
    (tmp_path / "seed=0/config.yaml").write_text(yaml.safe_dump(config))

    run_sweep("train", "seed=2,3", "loader.workers=1", out=tmp_path)

    assert summarise_rows(tmp_path) == [("", "4 runs", 0.55)]


def test_seeds_added_with_other_setting_get_own_row_and_label(fake_detector, tmp_path):
    run_sweep("train", "seed=0,1", out=tmp_path)
    run_sweep("train", "seed=2,3", "stage.window=3", out=tmp_path)
    assert summarise_rows(tmp_path) == [("stage.window=4", "2 runs", 0.45), ("stage.window=3", "2 runs", 0.65)]


def test_results_of_replaced_checkpoint_are_marked_and_not_averaged_with_new_ones(fake_detector, tmp_path):
    checkpoint = tmp_path / "model.ckpt"
    for seeds, weights in (("seed=0,1", b"first"), ("seed=2,3", b"second")):
        checkpoint.write_bytes(weights)
        run_sweep("train", seeds, f"checkpoint={checkpoint}", out=tmp_path / "sweep")

    labels, statuses, means = zip(*summarise_rows(tmp_path / "sweep"), strict=True)

    assert statuses == ("2 runs, stale: checkpoint changed since", "2 runs")
    assert means == (0.45, 0.65)
    assert labels[0] != labels[1]


def test_every_protocol_entry_reaches_the_row_that_it_belongs_to(fake_detector, tmp_path):
    fake_detector.get_protocol = lambda config: {
        "dataset": "fake",
        "causal": config["stage"]["window"] == 1,
        "scenes": list(range(100)),
        "failed scenes": {},
    }
    run_sweep("train", "stage.window=1,2", out=tmp_path)

    table = collect_table(tmp_path)

    markdown = format_markdown(table)
    assert "- Protocol. dataset: fake; scenes: 100 items (hash " in markdown
    assert "- Protocol of stage.window=1. causal: True\n- Protocol of stage.window=2. causal: False\n" in markdown
    for line in csv.DictReader(format_csv(table).splitlines()):
        assert ("causal: True" in line["protocol"]) == (line["row"] == "stage.window=1")


def test_mean_over_fewer_seeds_than_runs_says_so(fake_command, tmp_path):
    fake_command.compute_metrics = lambda config, directory: {"depth/abs_rel": [0.1, float("nan")][config["seed"]]}
    run_sweep("train", "seed=0,1", out=tmp_path)
    assert collect_table(tmp_path).rows[0].status == "2 runs, depth/abs_rel undefined in 1"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(["eval"], "with scene4d train"), (["train", "row=goe"], "Did you mean geo"), (["train", "scale=big"], "scale")],
)
def test_wrong_command_row_or_scale_is_named(arguments, expected):
    assert expected in get_error_message(*arguments, "experiment=tables/tasks")


@pytest.mark.parametrize(
    ("name", "original", "replacement", "expected"),
    [
        ("mine", "paper:", "papers:", "Unknown key 'papers'. Did you mean paper?"),
        ("mine", "set: [model", "sets: [model", "Did you mean rows[3].set?"),
        ("mine", '"60.90"', "60.90", "must be text in quotes"),
        ("mine", '{mAP %: "', '{mAP: "', "Did you mean mAP %?"),
        ("mine", "other:", "3:", "duplicate key 3"),
        ("tasks", "", "", "name of a built-in config"),
    ],
)
def test_mistake_in_users_table_recipe_is_refused(write_user_config, name, original, replacement, expected):
    directory = write_user_config(f"experiment/tables/{name}.yaml", USER_RECIPE.replace(original, replacement))
    assert expected in get_error_message(
        "train", "--config-dir", directory, f"experiment=tables/{name}", "--cfg", "job"
    )


@pytest.mark.parametrize(
    "name", ["experiment/tables/mine.yaml", "sweep.json", "3/metrics.json", "3/provenance.json", "3/config.yaml"]
)
def test_corrupted_recipe_or_record_is_read_or_refused(fake_detector, write_user_config, name):
    root = write_user_config("experiment/tables/mine.yaml", USER_RECIPE)
    assert run_sweep("train", "--config-dir", root, "experiment=tables/mine", out=root) == 0
    if name.endswith("config.yaml"):
        (root / "3/provenance.json").unlink()  # else the table does not read the config
    path = root / name
    content = path.read_bytes()
    serialise = json.dumps if path.suffix == ".json" else yaml.safe_dump
    mutated_contents = mutate_tree(yaml.safe_load(content)).map(lambda tree: serialise(tree).encode())

    @given(st.one_of(corrupt_bytes(content), mutated_contents))
    def read_corrupted_file(corrupted_content):
        path.write_bytes(corrupted_content)
        with suppress(UserError):
            for scale in ("paper", "tiny"):
                assert make_job_specs("train", ["experiment=tables/mine", f"scale={scale}"], ConfigGroups(root))
            table = collect_table(root)
            assert all(format_table(table) for _, format_table in FORMATS.values())

    read_corrupted_file()


def test_labels_stay_text_and_second_hand_figures_are_marked():
    table = Table("t", ["m"], [Row(r"=a|<b>_c%\input", "1 run", [Cell(1.0, None, "2.5†")])], [])
    assert r"| =a\|\<b\>\_c%\\input | 1.00 | 2.5†  |" in format_markdown(table)
    assert "† Known only second-hand" in format_markdown(table)
    assert r"=a\textbar{}\textless{}b\textgreater{}\_c\%\textbackslash{}input & 1.00 & 2.5\dag{}" in format_latex(table)
    assert format_csv(table).splitlines()[1].startswith(r"'=a|<b>_c%\input,m,1.0,,2.5,1,")


@pytest.mark.parametrize("text", ["=1+1", "+1+1", "-1+1", "@SUM(1)", "\t=1+1", " =1+1", "a;=1+1"])
@pytest.mark.parametrize("delimiter", ",;")
def test_no_csv_field_is_a_formula(text, delimiter):
    row = Row(text, text, [Cell(-1.5, None, text)], [text], {text: text})

    content = format_csv(Table(text, [text], [row], [text]))

    _, fields = csv.reader(content.splitlines(), delimiter=delimiter)
    assert not [field for field in fields if field.strip().startswith(tuple("=+-@")) and field != "-1.5"]
    assert ",-1.5," in content


def test_the_seven_task_rows_share_weights_batches_and_budget():
    weights = {}
    batches = []
    stages = set()
    for job in compose_jobs("train", ["experiment=tables/tasks", "scale=tiny", "loader.workers=0"]):
        splits = builders.build_splits(job.command_config)
        module = builders.build_module(job.command_config, splits.spec)
        for name, tensor in module.model.state_dict().items():
            assert torch.equal(weights.setdefault(name, tensor), tensor), name
        datamodule = builders.build_datamodule(job.command_config, splits=splits)
        datamodule.configure(module.get_data_requirements())
        batches.append(next(iter(datamodule.train_dataloader())))
        stages.update(builders.build_stages(job.command_config))

    assert len(batches) == 7
    assert all(torch.equal(batches[0].images, batch.images) for batch in batches)
    assert len(stages) == 1
