import numpy as np
import pytest

from scene4d.datamodules.generated.street import Streets
from scene4d.f4d.clips.clip import PredictedClip
from scene4d.f4d.clips.pipeline import predict_clip
from scene4d.f4d.clips.predictor import ClipPredictor, WindowOptions
from scene4d.f4d.clips.store import TensorFile
from scene4d.geometry.boxes import Boxes
from scene4d.tracking.tracker import MultiObjectTracker
from tests.support.oracle import OracleModel
from tests.support.predictions import run_predict, write_checkpoint

QUICK_OVERRIDES = "export=[]", "score=false", "tracker.min_score=0", "poses=reference"
WHITE = np.full((480, 320, 3), 255)

# Records what each frame really draws, and makes the page so slow that every frame gets new timestamps.
RECORD_SLOW_FRAMES = """() => {
  const viewer = window.__viserMutable;
  window.drawnFrames = [];
  viewer.scene.onAfterRender = () => {
    const nodes = viewer.nodeRefFromName;
    let boxEdges;
    nodes["/world/Tracks"].traverse((node) => {
      boxEdges ??= node.geometry?.attributes.instanceStart;
    });
    let labelTexture;  // holds each label's position in the frame of three.js, and its visibility
    viewer.scene.traverse((node) => {
      labelTexture ??= node.material?.uniforms?.uLabelData?.value;
    });
    const label = nodes["/world"].position.clone().fromArray(labelTexture.image.data);
    window.drawnFrames.push({
      world: nodes["/world"].position.toArray(),
      camera: nodes["/world/Cameras/camera_frustum 0"].position.toArray(),
      label: nodes["/world"].worldToLocal(label).toArray(),
      boxCorner: [boxEdges.getX(0), boxEdges.getY(0), boxEdges.getZ(0)],
    });
    for (const end = performance.now() + 250; performance.now() < end; );
  };
}"""
IS_LABEL_DRAWN = """() => {
  let isDrawn = false;
  window.__viserMutable.scene.traverse((node) => {
    isDrawn ||= node.material?.uniforms?.uLabelData?.value.image.data[0];
  });
  return isDrawn;
}"""
GET_VIEW_POSITION = "() => window.__viserMutable.cameraControl.getPosition().toArray()"


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """Two clips of six timestamps, from an untrained model."""
    directory = tmp_path_factory.mktemp("clips")
    run_predict(write_checkpoint(directory / "last.ckpt"), directory / "run", *QUICK_OVERRIDES)
    return directory / "run"


def compute_changed_fraction(first, second):
    return (np.abs(first - second).max(-1) > 30).mean()


def test_slider_and_each_layer_change_the_scene(run_directory, start_viewer, open_tab):
    tab = open_tab(start_viewer(run_directory, "budget=3000", "min_score=0").url)
    tab.wait_for_text("val-000000: 0.00 of 0.50 s")
    tab.toggle_checkboxes("Points", "Tracks", "Follow vehicle")
    first = tab.wait_for_screenshot(lambda image: 0.002 < compute_changed_fraction(image, WHITE) <= 0.05)

    view_position = tab.page.evaluate(GET_VIEW_POSITION)
    tab.page.get_by_role("slider").first.focus()
    tab.page.keyboard.down("ArrowRight")
    tab.wait_for_text("val-000000: 0.10 of 0.50 s")
    tab.page.evaluate("new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
    tab.page.keyboard.up("ArrowRight")
    assert tab.page.evaluate(GET_VIEW_POSITION) == pytest.approx(view_position)  # only the time moves

    tab.page.get_by_role("slider").first.press("End")
    tab.wait_for_text("val-000000: 0.50 of 0.50 s")
    tab.wait_for_screenshot(lambda image: compute_changed_fraction(image, first) > 0.002)

    tab.toggle_checkboxes("Cameras")
    for layer in "Points", "Tracks", "Occupancy", "Gaussians":
        path_only = tab.wait_for_screenshot(lambda image: compute_changed_fraction(image, WHITE) <= 0.01)
        tab.toggle_checkboxes(layer)
        tab.wait_for_screenshot(lambda image, before=path_only: compute_changed_fraction(image, before) > 0.01)
        tab.toggle_checkboxes(layer)

    tab.page.evaluate("document.activeElement.blur()")
    tab.page.keyboard.down("ArrowRight")
    tab.wait_until(lambda: tab.page.evaluate(GET_VIEW_POSITION) != pytest.approx(view_position))  # elsewhere, it orbits


def test_cameras_boxes_and_labels_show_one_timestamp_during_playback_on_a_slow_page(tmp_path, start_viewer, open_tab):
    source = Streets("val", val_scenes=1, frames=10)
    predictor = ClipPredictor(OracleModel(source, (28, 56)), source, WindowOptions(score=False))
    clip = predict_clip(predictor, 0, tmp_path / "windows", MultiObjectTracker())
    # The boxes move with the vehicle, so that the position of any of them identifies the timestamp.
    clip.tracks = [clip.tracks[0].transform(pose) for pose in clip.timeline.world_from_vehicle]
    clip.save(tmp_path)
    tab = open_tab(start_viewer(tmp_path, "budget=2000").url)
    tab.wait_for_text("0.00 of 0.90 s")
    tab.page.wait_for_function(IS_LABEL_DRAWN)

    tab.page.evaluate(RECORD_SLOW_FRAMES)
    tab.toggle_checkboxes("Play")
    tab.page.wait_for_function("new Set(window.drawnFrames.map((frame) => frame.boxCorner[0])).size >= 6")

    origin = clip.timeline.world_from_vehicle[0, :3, 3].numpy()
    camera_positions = clip.timeline.world_from_camera[:, 0, :3, 3].numpy() - origin
    vehicle_distances = np.linalg.norm(clip.timeline.world_from_vehicle[:, :3, 3].numpy() - origin, axis=1)
    corners = np.stack([boxes.compute_corners().numpy() for boxes in clip.tracks]) - origin
    for frame in tab.page.evaluate("window.drawnFrames"):
        index = np.linalg.norm(corners[:, 0, 0] - frame["boxCorner"], axis=1).argmin()
        np.testing.assert_allclose(frame["boxCorner"], corners[index, 0, 0], atol=1e-3)
        np.testing.assert_allclose(frame["camera"], camera_positions[index], atol=1e-3)
        assert np.linalg.norm(corners[index, :, 1::2].mean(1) - frame["label"], axis=1).min() < 1e-3
        assert np.linalg.norm(frame["world"]) == pytest.approx(vehicle_distances[index], abs=1e-3)


def test_moving_the_slider_reads_one_timestamp_and_draws_its_boxes(run_directory, start_viewer, monkeypatch):
    viewer = start_viewer(run_directory, "min_score=0")
    viewer._clip_dropdown.value = "val-000001"
    viewer.request_redraw().result()
    dense_reads = []
    read = TensorFile.read

    def record_read(file, name, index=None):
        if name.startswith(("depth", "colours")):
            dense_reads.append((file.path, name))
        return read(file, name, index)

    monkeypatch.setattr(TensorFile, "read", record_read)
    viewer._time_slider.value = 5
    viewer.request_redraw().result()

    clip = PredictedClip.open(run_directory / "clips/val-000001")
    window, row = clip.get_window_and_row(5)
    assert {name for _, name in dense_reads} == {f"depth.{row}", f"colours.{row}"}
    assert all(path.samefile(window.path) for path, _ in dense_reads)
    edges = viewer.server.scene.get_handle_by_name("/world/Tracks/line_segments 0").points
    expected_centres = clip.tracks[5].centre - clip.timeline.world_from_vehicle[0, :3, 3]
    assert len(expected_centres) > 0
    np.testing.assert_allclose(edges.reshape(-1, 24, 3).mean(1), expected_centres, atol=1e-3)


def test_track_score_slider_hides_tracks_and_their_labels(run_directory, start_viewer):
    viewer = start_viewer(run_directory, "min_score=0")
    boxes = Boxes.cat(viewer.clip.tracks)
    mean_scores = np.array([boxes.score[boxes.track == track].mean() for track in viewer.clip.tracks[0].track])
    viewer._score_slider.value = float(np.unique(mean_scores)[-3:-1].mean())

    viewer.request_redraw().result()

    expected_count = (mean_scores >= viewer._score_slider.value).sum()
    assert 0 < expected_count < len(mean_scores)
    assert len(viewer.server.scene.get_handle_by_name("/world/Tracks/line_segments 0").points) == 12 * expected_count
    assert len(viewer.canvas._labels["Tracks"]) == expected_count
    assert f"{expected_count} of {len(mean_scores)} tracks" in viewer._status_html["Tracks"]


def test_model_without_depth_offers_only_its_own_layers(tmp_path, start_viewer):
    run_predict(write_checkpoint(tmp_path / "last.ckpt", ("det",)), tmp_path / "run", *QUICK_OVERRIDES, "clips=[0]")

    viewer = start_viewer(tmp_path / "run")

    assert list(viewer._layer_checkboxes) == ["Cameras", "Tracks"]
    assert not viewer._status_html["error"]
    assert viewer.server.scene.get_handle_by_name("/world/Cameras/camera_frustum 5").image is None
