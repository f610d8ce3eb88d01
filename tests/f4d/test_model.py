import pytest
import torch
import torch.nn.functional as F

from scene4d.f4d import model as model_module
from scene4d.f4d.backbone.motion import match_blocks
from scene4d.f4d.heads.deformable import DeformableAttention
from scene4d.f4d.heads.poses import PoseEstimates
from scene4d.f4d.heads.pyramid import PyramidFeatures
from scene4d.f4d.prediction import Prediction, set_camera_poses
from scene4d.geometry.se3_torch import invert_pose, transform_points
from scene4d.utils.errors import UserError
from tests.support import models

WITH_AND_WITHOUT_EXTENSIONS = pytest.mark.parametrize("options", [{}, models.EXTENSIONS], ids=["paper", "extended"])


def list_tensors(fields):
    tensors = []
    fields.map(lambda tensor: tensors.append(tensor) or tensor)
    return tensors


@WITH_AND_WITHOUT_EXTENSIONS
@torch.no_grad()
def test_predictions_do_not_read_any_label_or_reference_pose(options):
    model = models.make_model(**options).eval()
    batch = models.make_batch(3)
    noise = {name: torch.randn_like(getattr(batch, name)) for name in ("world_from_camera", "world_from_vehicle")}
    held_out = batch.held_out.replace(world_from_camera=None, world_from_vehicle=None, boxes=None)
    corrupted = batch.replace(**noise, depth=None, boxes=None, occupancy=None, held_out=held_out)

    torch.testing.assert_close(list_tensors(model(corrupted)), list_tensors(model(batch)), atol=0, rtol=0)
    assert torch.equal(model(batch, poses="reference").world_from_camera, batch.world_from_camera)


@pytest.mark.parametrize(
    ("task", "absent_modules"),
    [("geo", ("pyramid", "detection", "occupancy")), ("det", ("poses", "dense", "occupancy")), ("occ", ("dense",))],
)
def test_disabled_head_is_not_built_and_other_initial_weights_are_unchanged(task, absent_modules):
    all_weights = models.make_model().state_dict()

    weights = models.make_model([task]).state_dict()

    assert not [name for name in weights if name.startswith((*absent_modules, "gaussians"))]
    torch.testing.assert_close(weights, {name: all_weights[name] for name in weights}, atol=0, rtol=0)


@pytest.mark.parametrize("rig", ["reference", "predicted"])
def test_true_trajectory_gives_each_camera_its_pose_at_its_own_exposure(rig):
    batch = models.make_batch(4)
    trajectory = invert_pose(batch.world_from_camera[:, :1, 0]) @ batch.world_from_camera[:, :, 0]
    true_rig = invert_pose(batch.vehicle_from_camera[:, :1]) @ batch.vehicle_from_camera
    estimated_rig = true_rig if rig == "predicted" else torch.eye(4).expand_as(true_rig)  # must then be ignored
    prediction = Prediction()

    set_camera_poses(prediction, PoseEstimates(estimated_rig[:, None], trajectory[:, None, None]), batch, rig)

    torch.testing.assert_close(prediction.world_from_camera, batch.world_from_camera, atol=0.03, rtol=0)
    synchronous_poses = batch.world_from_vehicle[:, :, None] @ batch.vehicle_from_camera[:, None]
    assert (synchronous_poses - batch.world_from_camera).abs().max() > 0.06


@torch.no_grad()
def test_long_window_of_constant_input_gives_constant_relative_poses():
    """No timestamp index is encoded, so 48 timestamps contain no input that 8 do not."""
    model = models.make_model(["geo"]).eval()
    torch.nn.init.normal_(model.poses.ego.pose_branch.fc2.weight, std=0.1)

    def predict_translations(timestamp_count):
        window = models.make_batch().replace(held_out=None)[0].select_timestamps([0] * timestamp_count)
        window.label_times = torch.arange(timestamp_count) * 0.2
        window.times = window.times + window.label_times[:, None]
        world_from_vehicle = model(window.stack([window])).world_from_vehicle[0]
        return (invert_pose(world_from_vehicle[:-1]) @ world_from_vehicle[1:])[:, :3, 3]

    short = predict_translations(8)
    long = predict_translations(48)

    torch.testing.assert_close(long, long[:1].expand(47, 3), atol=1e-3, rtol=0)
    assert (long[0] - short[0]).norm() < 0.1 * short[0].norm()


@WITH_AND_WITHOUT_EXTENSIONS
@torch.no_grad()
def test_result_is_independent_of_chunk_and_batch_size(options, monkeypatch):
    model = models.make_model(**options).eval()
    batch = models.make_batch(3, size=2)
    expected = model(batch).replace(boxes=None)[1:]
    monkeypatch.setattr(model_module, "_CHUNK_PATCHES", 100)

    actual = model(batch[1:]).replace(boxes=None)

    torch.testing.assert_close(list_tensors(actual), list_tensors(expected), atol=1e-4, rtol=1e-4)


@WITH_AND_WITHOUT_EXTENSIONS
@torch.no_grad()
def test_one_camera_and_one_timestamp_give_finite_outputs(options):
    batch = models.make_batch(1).replace(held_out=None)
    batch = batch.replace(
        images=batch.images[:, :, :1],
        times=batch.times[:, :, :1],
        camera=batch.camera[:, :1],
        vehicle_from_camera=batch.vehicle_from_camera[:, :1],
    )

    prediction = models.make_model(**options).eval()(batch)

    assert all(tensor.isfinite().all() for tensor in list_tensors(prediction))
    torch.testing.assert_close(prediction.world_from_camera[:, 0], batch.vehicle_from_camera)


@pytest.mark.parametrize("stride", [1, 2, 4, 8])
def test_block_matching_finds_a_translation(stride):
    previous = 255 * torch.rand(1, 32, 48, generator=torch.manual_seed(0))

    probabilities = match_blocks(previous.roll((1, -3), (1, 2)), previous, stride)[0]

    assert probabilities.shape[:2] == (32 // stride, 48 // stride)
    border = max(8 // stride, 1)
    assert (probabilities[border:, : -2 * border, 4 - 1, 16 + 3] > 0.99).all()


@pytest.mark.parametrize("lens", ["pinhole", "ftheta"])
def test_query_samples_the_pixel_that_its_point_projects_to(lens):
    """Each feature is its pixel's ray in the vehicle frame, so a sample must point at its query."""
    batch = models.make_batch(lens=lens)
    vehicle_from_camera = batch.vehicle_from_camera.clone()
    vehicle_from_camera[..., :3, 3] = 0
    rays = transform_points(vehicle_from_camera[:, :, None, None], batch.camera.resize(64, 48).compute_rays())
    pyramid = PyramidFeatures([F.normalize(rays, dim=-1)] * 3, batch.camera, vehicle_from_camera)
    attention = DeformableAttention(3, anchor_count=1, offset_count=0, initial_radius=0)
    attention.output = torch.nn.Identity()
    azimuth = torch.linspace(0, 2 * torch.pi, 50)
    visible_points = 10 * torch.stack([azimuth.cos(), azimuth.sin(), 0.1 * (3 * azimuth).sin()], -1)
    points = torch.cat([visible_points, torch.tensor([[0.0, 0, 30]])])  # no camera looks straight up

    samples = attention(torch.zeros(1, 51, 3), points[None, :, None], pyramid)[0]

    torch.testing.assert_close(samples[:50], F.normalize(visible_points, dim=-1), atol=0.02, rtol=0)
    assert not samples[50].any()


@torch.no_grad()
def test_box_gets_only_an_attribute_of_its_class():
    boxes = models.make_model(["det"]).eval()(models.make_batch()).boxes
    assert set(boxes.attribute[boxes.label == 2].tolist()) == {-1}
    assert (boxes.attribute[boxes.label < 2] >= 0).all()


@pytest.mark.parametrize(
    "options",
    [
        {"image_size": [30, 56]},
        {"layers": 3},
        {"queries": 0},
        {"heads": 3},
        {"dpt_width": 20},
        {"lifting": "lls"},
        {"matching_levels": 5},
        {"encoder_taps": 2},
        {"image_queries": 5, "detection_2d": False},
    ],
    ids=str,
)
def test_invalid_architecture_value_is_named(options):
    with pytest.raises(UserError, match=next(iter(options))):
        models.make_model(**options)


@torch.no_grad()
def test_backbone_in_bfloat16_gives_the_same_outputs_under_autocast():
    model = models.make_model(["geo"]).eval()
    batch = models.make_batch()
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(batch)

    model.convert_backbone_to_bfloat16()

    with torch.autocast("cpu", torch.bfloat16):
        actual = model(batch)
    assert model.aggregator.cross_blocks[0].mlp.fc1.weight.dtype == torch.bfloat16
    assert torch.equal(actual.dense.depth, expected.dense.depth)
    assert torch.equal(actual.world_from_camera, expected.world_from_camera)
