"""Initial weights from VGGT, from timm and from a checkpoint with other labels."""

import dataclasses
import re
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch

from scene4d.f4d.checkpoints import Checkpoint
from scene4d.f4d.config import SCENE_SCALE_M, ModelConfig
from scene4d.f4d.finetuning import initialise_from_checkpoint
from scene4d.f4d.heads.detection import REFERENCE_POINT_UNIT_M
from scene4d.f4d.model import Foundation4D
from scene4d.f4d.vggt import initialise_from_vggt
from scene4d.geometry.grids import VoxelGrid
from scene4d.utils.errors import UserError
from tests.support import models


def make_vggt_weights(width=64, block_count=3, dpt_width=16):
    """Return random tensors under VGGT's published parameter names, at a small size."""
    shapes = {}

    def add_layer(name, *shape, bias=True):
        shapes[f"{name}.weight"] = shape
        if bias:
            shapes[f"{name}.bias"] = shape[:1]

    def add_block(name, block_width, head_width=0):
        for norm in ("norm1", "norm2"):
            add_layer(f"{name}.{norm}", block_width)
        add_layer(f"{name}.attn.qkv", 3 * block_width, block_width)
        add_layer(f"{name}.attn.proj", block_width, block_width)
        add_layer(f"{name}.mlp.fc1", 4 * block_width, block_width)
        add_layer(f"{name}.mlp.fc2", block_width, 4 * block_width)
        for norm in ("q_norm", "k_norm") if head_width else ():
            add_layer(f"{name}.attn.{norm}", head_width)
        shapes.update({f"{name}.ls1.gamma": (block_width,), f"{name}.ls2.gamma": (block_width,)})

    dino = "aggregator.patch_embed"
    shapes |= {f"{dino}.cls_token": (1, 1, width), f"{dino}.pos_embed": (1, 65, width)}
    shapes |= {f"{dino}.register_tokens": (1, 4, width), f"{dino}.mask_token": (1, width)}
    shapes |= {"aggregator.camera_token": (1, 2, 1, width), "aggregator.register_token": (1, 2, 4, width)}
    add_layer(f"{dino}.patch_embed.proj", width, 3, 14, 14)
    add_layer(f"{dino}.norm", width)
    for index in range(2):
        add_block(f"{dino}.blocks.{index}", width)
    for index in range(block_count):
        add_block(f"aggregator.frame_blocks.{index}", width, 32)
        add_block(f"aggregator.global_blocks.{index}", width, 32)
    add_block("camera_head.trunk.0", 2 * width)
    add_layer("camera_head.token_norm", 2 * width)
    add_layer("camera_head.trunk_norm", 2 * width)
    add_layer("camera_head.embed_pose", 2 * width, 9)
    add_layer("camera_head.poseLN_modulation.1", 6 * width, 2 * width)
    add_layer("camera_head.pose_branch.fc1", width, 2 * width)
    add_layer("camera_head.pose_branch.fc2", 9, width)
    levels = [(dpt_width, 4), (2 * dpt_width, 2), (4 * dpt_width, 0), (4 * dpt_width, 3)]
    for head, output_count in (("depth_head", 2), ("point_head", 4)):
        add_layer(f"{head}.norm", 2 * width)
        for level, (channels, kernel_size) in enumerate(levels):
            add_layer(f"{head}.projects.{level}", channels, 2 * width, 1, 1)
            if kernel_size:
                add_layer(f"{head}.resize_layers.{level}", channels, channels, kernel_size, kernel_size)
            add_layer(f"{head}.scratch.layer{level + 1}_rn", dpt_width, channels, 3, 3, bias=False)
            add_layer(f"{head}.scratch.refinenet{level + 1}.out_conv", dpt_width, dpt_width, 1, 1)
            for unit in ("1.conv1", "1.conv2", "2.conv1", "2.conv2")[2 * (level == 3) :]:
                add_layer(f"{head}.scratch.refinenet{level + 1}.resConfUnit{unit}", dpt_width, dpt_width, 3, 3)
        add_layer(f"{head}.scratch.output_conv1", dpt_width // 2, dpt_width, 3, 3)
        add_layer(f"{head}.scratch.output_conv2.0", 32, dpt_width // 2, 3, 3)
        add_layer(f"{head}.scratch.output_conv2.2", output_count, 32, 1, 1)
    add_layer("track_head.fnet", 3, 3)
    return {name: 0.1 * torch.randn(shape) for name, shape in shapes.items()}


def initialise_model_from_vggt(vggt_weights, directory):
    safetensors.torch.save_file(vggt_weights, directory / "model.safetensors")
    model = models.make_model(["geo"], pose_width=128)
    return model.eval(), initialise_from_vggt(model, directory / "model.safetensors")


def make_checkpoint(model):
    weights = {name: torch.randn_like(tensor) for name, tensor in model.state_dict().items()}
    return Checkpoint(model.architecture, model.spec, model.tasks, 4, weights)


def test_vggt_initialises_every_tensor_that_it_has_a_counterpart_for(tmp_path):
    vggt_weights = make_vggt_weights()
    model, report = initialise_model_from_vggt(vggt_weights, tmp_path)

    new_pattern = r"aggregator\.conditioning|dense\.semantics|dense\.\w+\.skip|poses\.(summarise|motion|gap)"
    new_pattern += r"|poses\.\w+\.(read_summary|first_estimate|embed_estimate|pose_branch\.fc2)"
    assert [name for name in report.missing if not re.match(new_pattern, name)] == []
    unused_pattern = r"track_head|aggregator\.\w+_blocks\.1\.|camera_head\.(embed_pose|pose_branch\.fc2)"
    assert sorted(report.unused) == sorted(name for name in vggt_weights if re.match(unused_pattern, name))
    assert "track_head.fnet" in str(report)
    for name, vggt_name in {
        "aggregator.cross_blocks.1.attn.k_norm.bias": "aggregator.global_blocks.2.attn.k_norm.bias",
        "poses.ego.modulation.1.weight": "camera_head.poseLN_modulation.1.weight",
        "dense.points.fusions.0.side.conv2.weight": "point_head.scratch.refinenet1.resConfUnit1.conv2.weight",
    }.items():
        assert torch.equal(model.state_dict()[name], vggt_weights[vggt_name])
    assert model(models.make_batch()).dense.depth.isfinite().all()


def test_vggt_depth_and_points_start_at_the_same_scale(tmp_path):
    # VGGT's depth is exp(x) and a coordinate of its points is expm1(x), so these constant outputs are both 0.5.
    vggt_weights = make_vggt_weights()
    for head in ("depth_head", "point_head"):
        vggt_weights[f"{head}.scratch.output_conv2.2.weight"].zero_()
    vggt_weights["depth_head.scratch.output_conv2.2.bias"][0] = torch.tensor(0.5).log()
    vggt_weights["point_head.scratch.output_conv2.2.bias"][2] = torch.tensor(0.5).log1p()
    model, _ = initialise_model_from_vggt(vggt_weights, tmp_path)

    dense = model(models.make_batch()).dense

    torch.testing.assert_close(dense.depth, dense.points[..., 2])
    torch.testing.assert_close(dense.depth, torch.full_like(dense.depth, 0.5 * SCENE_SCALE_M))


def test_encoder_has_timms_published_weights(fetch_model):
    architecture = ModelConfig.from_dict(models.get_config("model=small")["model"])
    weights = Path(fetch_model(f"timm/{architecture.encoder}")) / "model.safetensors"
    model = Foundation4D(architecture, models.SPEC, ["det"], pretrained=weights).eval()
    overlay = {"file": str(weights)}
    reference = timm.create_model(architecture.encoder, True, pretrained_cfg_overlay=overlay, img_size=(28, 56)).eval()
    images = models.make_batch().images[0, 0]
    mean = torch.tensor(reference.pretrained_cfg["mean"])[:, None, None]
    std = torch.tensor(reference.pretrained_cfg["std"])[:, None, None]

    (expected,) = reference.forward_intermediates((images / 255 - mean) / std, 1, norm=True, intermediates_only=True)

    torch.testing.assert_close(model.encode(images), expected.movedim(1, -1), atol=1e-3, rtol=1e-3)


def test_further_matching_levels_keep_the_checkpoints_outputs():
    stored = models.make_model(["geo"]).eval()
    model = models.make_model(["geo"], matching_levels=4).eval()
    report = initialise_from_checkpoint(
        model, dataclasses.replace(make_checkpoint(stored), weights=stored.state_dict())
    )

    batch = models.make_batch()
    with torch.no_grad():
        actual, expected = model(batch), stored(batch)
    assert not report.missing
    torch.testing.assert_close(actual.dense.depth, expected.dense.depth)
    torch.testing.assert_close(actual.world_from_camera, expected.world_from_camera)


def test_classifier_rows_follow_their_names():
    checkpoint = make_checkpoint(
        models.make_model(["det"])
    )  # the classes car, truck, person; the attributes moving, parked
    spec = dataclasses.replace(
        models.SPEC,
        box_classes=("Pedestrian", "Tram", "Car", "truck"),
        attributes=("parked",),
        class_attributes=((), (), (0,), (0,)),
    )
    model = models.make_model(["det"], spec)
    initial = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    report = initialise_from_checkpoint(model, checkpoint, {"Pedestrian": "person", "truck": None})

    for name in ("detection.classify.2.weight", "detection.image_detector.classify.1.bias"):
        assert torch.equal(model.state_dict()[name][[0, 2]], checkpoint.weights[name][[2, 0]])
        assert torch.equal(model.state_dict()[name][[1, 3]], initial[name][[1, 3]])
    assert model.detection.classify[2].bias[4] == checkpoint.weights["detection.classify.2.bias"][4]
    assert report.new_classes == ["Tram", "truck"] and not report.missing
    with pytest.raises(UserError, match="Did you mean person"):
        initialise_from_checkpoint(model, checkpoint, {"Pedestrian": "persons"})


def test_classifier_of_renamed_classes_is_not_loaded_although_its_shape_fits():
    plain_spec = dataclasses.replace(models.SPEC, attributes=(), class_attributes=())
    checkpoint = make_checkpoint(models.make_model(["det"], plain_spec))
    model = models.make_model(["det"], dataclasses.replace(plain_spec, box_classes=("a", "b", "c")))

    report = initialise_from_checkpoint(model, checkpoint)

    missing_layers = {name.rpartition(".")[0] for name in report.missing}
    assert missing_layers == {"detection.classify.2", "detection.image_detector.classify.1"}
    narrow_model = models.make_model(["det"], encoder_options={"embed_dim": 32, "depth": 1, "num_heads": 2})
    with pytest.raises(UserError, match="another model size"):
        initialise_from_checkpoint(narrow_model, checkpoint)


def test_query_points_and_height_levels_follow_the_range_and_grid():
    stored_spec = dataclasses.replace(models.SPEC, box_range=(-20, -20, -3, 20, 20, 3))
    checkpoint = make_checkpoint(models.make_model(["det", "occ"], stored_spec))
    checkpoint.weights["detection.points"][0] = torch.tensor([-20, 10, 1]) / REFERENCE_POINT_UNIT_M
    spec = dataclasses.replace(
        stored_spec,
        box_range=(0, -8, -3, 60, 8, 3),
        grid=VoxelGrid((0, 0, 0.2), 0.4, (8, 8, 3)),  # starts two levels above the checkpoint's
        occupancy_classes=stored_spec.occupancy_classes[::-1],
    )
    model = models.make_model(["det", "occ"], spec)

    initialise_from_checkpoint(model, checkpoint)

    torch.testing.assert_close(model.detection.points[0] * REFERENCE_POINT_UNIT_M, torch.tensor([0.0, 4, 1]))
    assert torch.equal(model.occupancy.occupied.bias, checkpoint.weights["occupancy.occupied.bias"][2:5])
    expected = checkpoint.weights["occupancy.classify.bias"].view(12, -1)[2:5].flip(1)
    assert torch.equal(model.occupancy.classify.bias.view(3, -1), expected)
