import json

import numpy as np
import pytest

from scene4d.cli import main
from tests.support.recording_formats import write_matrix_table
from tests.support.recordings import get_walk, map_poses


def run_inspect(output_directory, *overrides):
    main(["inspect", f"out={output_directory}", *overrides])
    return read_inspection(output_directory)


def read_inspection(output_directory):
    return json.loads((output_directory / "inspection.json").read_text())


def test_recording_is_described_with_what_it_lacks(tmp_path, capsys):
    directory = write_matrix_table(tmp_path / "<b>room", get_walk()[:5])
    (directory / "depth/00002.png").unlink()

    inspection = run_inspect(tmp_path / "out", f"input={directory}", "frames.start=1", "samples=2")

    assert inspection["found"]["frames"] == "4"
    assert inspection["found"]["depth"].startswith("3 images of 256x192, 1000 units per metre")
    assert inspection["left_out"] == [f"Frames without depth: 1. The first is {directory}/images/00002.png."]
    assert "under the poses" in inspection["checks"][0]
    assert [(tmp_path / "out" / name).is_file() for name in inspection["overlays"]] == [True, True]
    assert inspection["left_out"][0] in capsys.readouterr().out
    assert "<b>room" not in (tmp_path / "out/report.html").read_text()


def test_failed_check_is_reported_with_overlays_and_its_setting_passes(tmp_path):
    frames = map_poses(get_walk()[:5], lambda pose: pose @ np.diag([1, -1, -1, 1]))
    directory = write_matrix_table(tmp_path / "room", frames)

    with pytest.raises(SystemExit, match="fails 1 of its checks"):
        run_inspect(tmp_path / "out", f"input={directory}", "samples=3")

    inspection = read_inspection(tmp_path / "out")
    assert "Set poses.axes=opengl" in inspection["problems"][0]
    assert len(inspection["overlays"]) == 3
    assert not run_inspect(tmp_path / "out", f"input={directory}", "samples=1", "poses.axes=opengl")["problems"]
    assert len(list((tmp_path / "out/overlays").iterdir())) == 1


def test_root_of_a_real_dataset_is_recognised(tmp_path, real_data):
    inspection = run_inspect(tmp_path, f"input={real_data / 'driving/kitti_raw'}", "samples=1")

    assert inspection["found"]["settings"].startswith("data=kitti ")
    assert inspection["overlays"] and not inspection["problems"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "Set input="),
        (["input=a", "data=street"], "not both"),
        (["data=street", "depth_scale=1000"], "depth_scale.* no effect with data="),
        (["data=rooms"], "directory of one scene"),
    ],
)
def test_contradictory_settings_are_refused(tmp_path, overrides, message):
    with pytest.raises(SystemExit, match=message):
        run_inspect(tmp_path, *overrides)


def test_directory_of_waymo_records_is_inspected_as_one_split(real_data, tmp_path, capsys):
    main(["inspect", f"input={real_data / 'driving/waymo'}", f"out={tmp_path / 'out'}"])
    assert "Checked the rig of one_frame: 5 cameras." in capsys.readouterr().out
