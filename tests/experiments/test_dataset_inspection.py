import numpy as np
import pytest

from scene4d.experiments.builders import compose_train_config
from scene4d.experiments.dataset_inspection import inspect_dataset
from scene4d.report.colours import get_class_colours
from scene4d.utils.errors import UserError
from tests.support import courtyard
from tests.support.rig_files import CLIP_PATH, convert_camera_key, write_rig


@pytest.fixture
def data(tmp_path):
    return compose_train_config("data=folder", f"data.root={write_rig(tmp_path, cameras=2)}").data


def test_inspection_reports_contents_and_draws_boxes_where_they_project(data, tmp_path):
    (tmp_path / CLIP_PATH / "images/cam1/0.11.jpg").unlink()

    inspection = inspect_dataset(data | {"split": "val"}, 1)

    assert inspection.found["train and val: cameras"] == "cam0 (64x48), cam1 (64x48)"
    assert inspection.found["train and val: frames"].startswith("3, of which 2 are keyframes")
    assert inspection.left_out == ["train and val: frames left out: 1 without an image from every camera."]
    assert "1.60 m above the road" in inspection.checks[0] and not inspection.problems
    (overlay,) = inspection.overlays.values()
    global_from_camera = courtyard.get_vehicle_pose(0) @ courtyard.make_vehicle_from_camera(0, 2)
    x, y, z, _ = np.linalg.inv(global_from_camera) @ courtyard.get_pedestrian_pose(0)[:, 3]
    is_box = np.abs(overlay[:600, :800].astype(int) - get_class_colours(["person"])[0]).max(-1) < 25
    np.testing.assert_allclose(np.argwhere(is_box).mean(0), 625 * np.array([y, x]) / z + [299.5, 399.5], atol=8)


def test_failed_check_and_missing_split_do_not_prevent_the_overlays(data, tmp_path):
    convert_camera_key(tmp_path, "vehicle_from_camera", np.linalg.inv)
    inspection = inspect_dataset(data, 2)
    assert "no directory for the split 'train'" in inspection.left_out[0] and "inverted" in inspection.problems[0]
    assert len(inspection.overlays) == 2
    with pytest.raises(UserError, match="no directory for the split 'test'"):
        inspect_dataset(data | {"split": "test"}, 2)
