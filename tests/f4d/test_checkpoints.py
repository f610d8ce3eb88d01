"""Reading and writing checkpoints, and what they record of their training data."""

import dataclasses
import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import timm
import torch

from scene4d.datamodules.driving.nuscenes.occupancy import OpenOccupancy
from scene4d.datamodules.driving.nuscenes.source import NuScenes
from scene4d.datamodules.generated.street import Streets
from scene4d.f4d import checkpoints
from scene4d.f4d.module import Foundation4DModule
from scene4d.f4d.protocol import make_driving_protocol
from scene4d.f4d.training_data import TrainingData
from scene4d.utils.errors import UserError
from tests.support import models
from tests.support.nuscenes_files import write_nuscenes


@pytest.fixture(scope="module")
def model():
    return models.make_model(["det", "occ"])


def write_checkpoint(path, model, edit_metadata):
    metadata = checkpoints.make_checkpoint_metadata(model, 4)
    edit_metadata(metadata)
    state_dict = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"scene4d": metadata, "state_dict": state_dict}, path)
    return path


def test_truncated_newer_and_pickled_files_are_refused(model, tmp_path):
    path = write_checkpoint(tmp_path / "last.ckpt", model, lambda metadata: metadata.update(version=99))
    with pytest.raises(UserError, match="upgrade scene4d"):
        checkpoints.load_model(path)
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(UserError, match="truncated"):
        checkpoints.load_model(path)
    torch.save({"scene4d": model.architecture}, path)
    for load in (checkpoints.load_model, Foundation4DModule.load_from_checkpoint):
        with pytest.raises(UserError, match="plain weights"):
            load(path)


@pytest.mark.parametrize("option", ["checkpoint_path", "cache_dir", "pretrained_cfg", "pretrained_cfg_overlay"])
def test_stored_option_that_names_a_file_never_reaches_timm(option, model, tmp_path, monkeypatch):
    path = write_checkpoint(
        tmp_path / "last.ckpt",
        model,
        lambda metadata: metadata["architecture"]["encoder_options"].update({option: str(tmp_path / "other.pth")}),
    )
    create_model = timm.create_model
    calls = []

    def record_call(*arguments, **keywords):
        calls.append(repr((arguments, keywords)))
        return create_model(*arguments, **keywords)

    monkeypatch.setattr(timm, "create_model", record_call)
    assert checkpoints.load_model(path).architecture == model.architecture
    assert len(calls) == 1 and "other.pth" not in calls[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"encoder": "local-dir:weights"}, "name of a timm model"),
        ({"encoder": "hf-hub:someone/model"}, "name of a timm model"),
        ({"encoder_options": {"block_fn": "my_module.Block"}}, "encoder_options.block_fn"),
        ({"encoder_options": {"act_layer": "../other"}}, "encoder_options.act_layer"),
        ({"encoder_options": {"embed_args": {"file": "other.pth"}}}, "encoder_options.embed_args"),
        ({"extra_heads": {"speed": {"_target_": "my_module.Head"}}}, "unknown architecture keys"),
    ],
)
def test_checkpoint_that_names_code_or_a_repository_is_refused(changes, message, model, tmp_path):
    path = write_checkpoint(tmp_path / "last.ckpt", model, lambda metadata: metadata["architecture"].update(changes))
    with pytest.raises(UserError, match=message):
        checkpoints.load_model(path)


def test_missing_or_non_finite_architecture_value_is_refused(model, tmp_path):
    path = write_checkpoint(tmp_path / "last.ckpt", model, lambda metadata: metadata["architecture"].pop("lifting"))
    with pytest.raises(UserError, match=r"lacks the architecture keys \['lifting'\]"):
        checkpoints.read_checkpoint(path)
    changes = {"encoder_options": {"init_values": torch.nan}}
    write_checkpoint(path, model, lambda metadata: metadata["architecture"].update(changes))
    with pytest.raises(UserError, match="init_values must be a finite number"):
        checkpoints.read_checkpoint(path)


def test_pretrained_directory_restores_model_and_training_data(model, tmp_path):
    training_data = TrainingData().add_sources([Streets("train", train_scenes=2)])
    Foundation4DModule(model, training_data=training_data).save_pretrained(tmp_path)

    loaded = Foundation4DModule.from_pretrained(tmp_path)

    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    torch.testing.assert_close(loaded.model.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert (loaded.model.architecture, loaded.model.spec) == (model.architecture, model.spec)
    assert loaded.training_data == training_data and not loaded.training
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "siglip"}))
    with pytest.raises(UserError, match="not a scene4d model"):
        checkpoints.read_checkpoint(tmp_path)


def test_model_round_trips_by_hub_name_and_a_local_path_is_never_looked_up(model, tmp_path, monkeypatch):
    hub_directory = tmp_path / "hub"
    looked_up_names = []

    class FakeApi:
        def create_repo(self, repo_id, private, exist_ok):
            assert private
            return SimpleNamespace(repo_id=repo_id)

        def upload_folder(self, repo_id, folder_path):
            shutil.copytree(folder_path, hub_directory / repo_id)

    def download_snapshot(repo_id, allow_patterns):
        looked_up_names.append(repo_id)
        return hub_directory / repo_id

    monkeypatch.setattr(huggingface_hub, "HfApi", FakeApi)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outputs").mkdir()
    checkpoints.Checkpoint(model.architecture, model.spec, model.tasks, 3, model.state_dict()).push_to_hub("me/tiny")

    assert checkpoints.read_checkpoint("me/tiny").window_length == 3
    for local_path in ("outputs/misspelt", "runs/last.ckpt", "run"):
        with pytest.raises(UserError, match="does not exist"):
            checkpoints.read_checkpoint(local_path)
    assert looked_up_names == ["me/tiny"]


def test_occupancy_frame_comes_from_the_checkpoint_if_the_data_has_none(model, tmp_path):
    write_nuscenes(tmp_path, ["scene-0103"])
    (tmp_path / "nuScenes-Occupancy").mkdir()
    labelled = NuScenes(tmp_path, "mini_val", occupancy="openoccupancy", skip_missing=True)
    unlabelled = NuScenes(tmp_path, "mini_val", skip_missing=True)
    expected = labelled.load(0, [0], (28, 28), ()).vehicle_from_grid
    training_data = TrainingData.model_validate_json(TrainingData().add_sources([labelled]).model_dump_json())

    adapted = training_data.adapt_source(unlabelled, labelled.spec, model.architecture)

    assert isinstance(adapted, NuScenes) and not torch.allclose(expected, torch.eye(4))
    torch.testing.assert_close(adapted.load(0, [0], (28, 28), ()).vehicle_from_grid, expected)
    assert unlabelled.load(0, [0], (28, 28), ()).vehicle_from_grid is None
    # A model whose grid lies in the vehicle frame does not take the dataset's frame.
    adapted = TrainingData().adapt_source(labelled, model.spec, model.architecture)
    assert adapted.load(0, [0], (28, 28), ()).vehicle_from_grid is None


def test_old_open_occupancy_checkpoint_gets_the_frame_of_the_real_lidar(model, real_data, tmp_path):
    spec = dataclasses.replace(model.spec, grid=OpenOccupancy.grid, occupancy_classes=OpenOccupancy.classes)

    def convert_to_old_format(metadata):
        metadata["spec"] = spec.to_dict()
        del metadata["training_data"]

    checkpoint = checkpoints.read_checkpoint(write_checkpoint(tmp_path / "last.ckpt", model, convert_to_old_format))
    root = real_data / "driving/nuscenes"
    source = checkpoint.adapt_source(NuScenes(root, "mini_val", skip_missing=True))
    reference = NuScenes(root, "mini_val", occupancy="openoccupancy", occupancy_dir=tmp_path, skip_missing=True)

    actual = source.load(0, [0], (28, 28), ()).vehicle_from_grid
    torch.testing.assert_close(actual, reference.load(0, [0], (28, 28), ()).vehicle_from_grid, atol=0.05, rtol=0)


@pytest.mark.parametrize("train_scenes", [2, 5000], ids=["listed clips", "too many clips to list"])
def test_protocol_names_training_frames_and_subsets(train_scenes):
    training_data = TrainingData().add_sources([Streets("train", train_scenes=train_scenes)])

    def make_protocol(source, clip_indices):
        return make_driving_protocol(
            source, sample_count=1, clip_indices=clip_indices, uses_future_frames=True, training_data=training_data
        )

    protocol = make_protocol(Streets("train", train_scenes=6000), [1, 5500])
    assert protocol["trained_on"].startswith("1 of the 2 scored clips")
    assert protocol["subset"] == "2 of 6000 clips"
    for unseen in (Streets("val", val_scenes=2), Streets("train", train_scenes=2, seed=1)):
        assert not {"trained_on", "subset", "training_data"} & make_protocol(unseen, [0, 1]).keys()


@pytest.mark.parametrize("share_weights", [False, True])
def test_model_built_without_initialisation_has_every_weight_and_buffer(share_weights):
    expected = models.make_model(**models.EXTENSIONS)
    weights = {
        name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in expected.state_dict().items()
    }
    weights["poses.gap.weight"] = weights["poses.gap.weight"].double()
    checkpoint = checkpoints.Checkpoint(expected.architecture, expected.spec, expected.tasks, 2, weights)

    actual = checkpoint.build_model(share_weights=share_weights)

    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0, check_stride=True)
    torch.testing.assert_close(dict(actual.named_buffers()), dict(expected.named_buffers()), atol=0, rtol=0)
    assert (actual.aggregator.special.data_ptr() == weights["aggregator.special"].data_ptr()) == share_weights
