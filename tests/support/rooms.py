"""Small generated rooms, their maps, a scripted SLAM back end, and tiny versions of FreeOcc's pretrained networks."""

import dataclasses
from functools import cache

import cv2
import torch

from benchmarks.freeocc.networks import write_letter_tokenizer
from benchmarks.freeocc.recordings import write_scannet_recording
from scene4d.datamodules.generated.room import CLASSES, Room
from scene4d.freeocc import Mapper
from scene4d.freeocc.mapping.gaussian_optimiser import AnchoredUpdate
from scene4d.freeocc.semantics.saved import LabelImages
from scene4d.freeocc.slam.given import GivenPoses
from scene4d.freeocc.slam.interface import SlamUpdate


class FakeSlam:
    """A back end with only the required methods. It publishes every frame at `get_pose(frame)`."""

    metric = True

    def __init__(self, get_pose=lambda frame: frame.world_from_camera, final_update=None):
        self.protocol = {}
        self.get_pose = get_pose
        self.final_update = final_update or SlamUpdate()
        self.poses = {}

    def track(self, frame):
        self.poses[frame.index] = self.get_pose(frame)
        return SlamUpdate([dataclasses.replace(frame, world_from_camera=self.poses[frame.index])])

    def finish(self):
        return self.final_update

    def trajectory(self):
        return self.poses


@cache
def get_small_room():
    return Room(seed=3, frames=12, width=160)


def create_mapper(slam=None, **options):
    """Create a mapper on the CPU, with ground truth labels and no anchored update."""
    defaults = {"semantics": LabelImages(names=CLASSES), "update": AnchoredUpdate(steps=0), "device": "cpu"}
    return Mapper(slam or GivenPoses(), **defaults | options)


def build_mapper(frames, slam=None, **options):
    """Return a finished mapper of `frames`."""
    mapper = create_mapper(slam, **options)
    for frame in frames:
        mapper.add(frame)
    mapper.finish()
    return mapper


@cache
def get_room_map():
    """Return the map of the small room. It is shared between tests, so none may modify it."""
    return build_mapper(get_small_room()).map


def renumber_frames(frames):
    """Return `frames` with consecutive indices, one second apart."""
    return [dataclasses.replace(frame, index=index, time=float(index)) for index, frame in enumerate(frames)]


def compute_world_points(frame):
    points = (frame.camera.compute_rays().double().numpy() * frame.depth[..., None])[frame.depth > 0]
    return points @ frame.world_from_camera[:3, :3].T + frame.world_from_camera[:3, 3]


def write_sequence(directory, frames):
    """Write `frames` in ScanNet's export layout, with label images in labels/."""
    frames = list(frames)
    write_scannet_recording(directory, frames)
    (directory / "labels").mkdir()
    for index, frame in enumerate(frames):
        cv2.imwrite(str(directory / f"labels/{index}.png"), frame.labels)
    (directory / "labels/classes.txt").write_text("\n".join(CLASSES))
    return directory


def write_tiny_models(directory):
    """Write tiny random CLIP, SigLIP, DINO and SAM models in the real formats, as subdirectories of those names."""
    import timm
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    towers = {
        "text_config": sizes | {"vocab_size": 32, "max_position_embeddings": 32, "eos_token_id": 1, "bos_token_id": 0},
        "vision_config": sizes | {"image_size": 32, "patch_size": 8},
    }
    transformers.CLIPModel(transformers.CLIPConfig(**towers, projection_dim=8)).save_pretrained(directory / "clip")
    transformers.SiglipModel(transformers.SiglipConfig(**towers)).save_pretrained(directory / "siglip")
    for name in ("clip", "siglip"):
        write_letter_tokenizer(directory / name)
    shape = {"embed_dim": 16, "depth": 1, "num_heads": 2, "patch_size": 2, "img_size": 16}
    dino = timm.create_model("vit_small_patch14_reg4_dinov2", **shape)
    timm.models.save_for_hf(dino, directory / "dino", model_args=shape, safe_serialization=True)
    image = {"image_size": 64, "patch_size": 4}
    vision = {"output_channels": 16, "num_pos_feats": 8, "global_attn_indexes": [1], "window_size": 4, "mlp_dim": 32}
    sam = transformers.SamConfig(
        vision_config=sizes | image | vision | {"initializer_range": 0.2},  # the default underflows in float16
        prompt_encoder_config=image | {"hidden_size": 16},
        mask_decoder_config={"hidden_size": 16, "mlp_dim": 32, "num_attention_heads": 2, "iou_head_hidden_dim": 16},
    )
    transformers.SamModel(sam).save_pretrained(directory / "sam")
    return directory
