import numpy as np
import pytest

from scene4d.datamodules.indoor.recordings import open_recording
from scene4d.freeocc.mapping.gaussian_optimiser import AnchoredUpdate
from scene4d.freeocc.projection.projector import grid_around, project
from scene4d.freeocc.projection.rules import Paper, Released, Widened
from scene4d.freeocc.semantics.pooled import PooledSemantics
from scene4d.freeocc.semantics.trident import Trident
from scene4d.io.occupancy import OCCUPIED
from tests.support.rooms import build_mapper, get_room_map, get_small_room, write_tiny_models

pytestmark = pytest.mark.gpu


def test_real_map_matches_cpu(real_data):
    frames = list(open_recording(real_data / "indoor/hololens")[:80])
    cpu, cuda = (build_mapper(frames, semantics=None, update=AnchoredUpdate(), device=name) for name in ("cpu", "cuda"))
    expected_state = cpu.occupancy().state
    mismatch_count = (cuda.occupancy().state != expected_state).sum()
    occupied_count = (expected_state == OCCUPIED).sum()
    print(f"{mismatch_count} voxels differ; {occupied_count} are occupied")
    assert occupied_count > 5000
    assert mismatch_count < 0.002 * occupied_count
    assert (cuda.map.gaussians.colours - cpu.map.gaussians.colours).abs().mean() < 0.003


@pytest.mark.parametrize("rule", [Widened(), Paper(), Released()])
def test_labels_match_cpu(rule):
    grid = grid_around(get_room_map().extent(), 0.08)
    cpu, cuda = (project(get_room_map(), grid, rule=rule, device=name) for name in ("cpu", "cuda"))
    assert (cpu.label != cuda.label).sum() < 0.005 * (cpu.label > 0).sum()


def test_cuda_graph_replay_gives_each_image_its_own_embeddings(tmp_path):
    models = write_tiny_models(tmp_path)
    images = [frame.image for frame in list(get_small_room())[:4]]
    images += [images[0][:100], images[1], images[2]]  # another shape discards the graph
    reused = PooledSemantics(str(models / "siglip"), str(models / "dino"), device="cuda")
    for image in images:
        fresh = PooledSemantics(str(models / "siglip"), str(models / "dino"), device="cuda")
        actual = reused.segment_image(image).embeddings
        np.testing.assert_allclose(actual, fresh.segment_image(image).embeddings, atol=1e-3)


def test_half_precision_networks_match_cpu(tmp_path):
    models = write_tiny_models(tmp_path)
    image = get_small_room()[0].image
    siglip, dino, sam = (str(models / name) for name in ("siglip", "dino", "sam"))
    for create_semantics in (
        lambda device: PooledSemantics(siglip, dino, device=device),
        lambda device: Trident(siglip, dino, sam, ["{}"], 24, 4, 2, device=device),
    ):
        cpu = create_semantics("cpu")
        cuda = create_semantics("cuda")
        actual, expected = (semantics.segment_image(image).embeddings[:300] for semantics in (cuda, cpu))
        assert np.median((actual * expected).sum(1)) > 0.99
        assert (cuda.language.embeddings * cpu.language.embeddings).sum(1).min() > 0.99
