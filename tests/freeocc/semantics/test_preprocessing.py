"""Each network's input, compared with the output of the network's own processor."""

import shutil

import cv2
import numpy as np
import PIL.Image
import pytest
import timm
import torch
import transformers

from scene4d.freeocc.semantics import encoders
from scene4d.freeocc.semantics.encoders import DinoEncoder, PatchEncoder, TextEncoder
from scene4d.freeocc.semantics.patch_grids import make_sliding_windows
from scene4d.freeocc.semantics.pretrained import ImagePreprocessor
from scene4d.freeocc.semantics.trident import Trident

CPU = torch.device("cpu")
SIGLIP_ID = "google/siglip2-base-patch16-224"


def make_smooth_image(height, width):
    """Resampling filters agree on a smooth image. Its channels differ, which exposes their order."""
    coarse = np.random.default_rng(0).integers(0, [256, 128, 64], (3, 3, 3)).astype(np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def capture_inputs(module):
    inputs = []
    module.register_forward_pre_hook(lambda _module, args: inputs.append(args[0]))
    return inputs


def assert_same_pixels(actual, expected):
    """0.04 is about two grey levels."""
    torch.testing.assert_close(actual, torch.as_tensor(np.asarray(expected)), atol=0.04, rtol=0)


@pytest.mark.parametrize(
    ("kind", "processor_name", "statistics"),
    [
        ("siglip", "SiglipImageProcessor", {}),
        ("clip", "CLIPImageProcessor", {}),
        ("clip", "CLIPImageProcessor", {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.6, 0.7]}),
    ],
)
def test_image_tower_input_equals_its_processor(models, tmp_path, kind, processor_name, statistics):
    size = {"height": 32, "width": 32}
    processor = getattr(transformers, processor_name)(size=size, do_center_crop=False, **statistics)
    directory = shutil.copytree(models[kind], tmp_path / kind)
    if statistics:
        processor.save_pretrained(directory)
    encoder = PatchEncoder(str(directory), CPU)
    inputs = capture_inputs(encoder.tower.embeddings)
    image = make_smooth_image(96, 128)

    encoder.encode_windows(image, (4, 4), make_sliding_windows((4, 4), 4, 1))

    assert_same_pixels(inputs[0], processor(PIL.Image.fromarray(image)).pixel_values)


def test_dino_input_equals_its_timm_transform(models):
    encoder = DinoEncoder(models["dino"], CPU)
    data_config = timm.data.resolve_model_data_config(encoder.model) | {"input_size": (3, 64, 64), "crop_pct": 1.0}
    inputs = capture_inputs(encoder.model.patch_embed)
    image = make_smooth_image(128, 128)

    encoder(image, (32, 32))

    assert_same_pixels(inputs[0][0], timm.data.create_transform(**data_config)(PIL.Image.fromarray(image)))


@pytest.mark.parametrize("image_shape", [(96, 128), (128, 64)])
def test_sam_input_equals_its_processor(models, image_shape):
    trident = Trident(models["siglip"], models["dino"], models["sam"], ["{}"], device="cpu")
    processor = transformers.SamImageProcessor(size={"longest_edge": 64}, pad_size={"height": 64, "width": 64})
    inputs = capture_inputs(trident.sam.vision_encoder.patch_embed)
    image = make_smooth_image(*image_shape)

    trident._encode_with_sam(image)

    assert_same_pixels(inputs[0], processor(PIL.Image.fromarray(image)).pixel_values)


@pytest.mark.parametrize(("name", "model_type"), [(SIGLIP_ID, "siglip"), ("facebook/sam-vit-base", "sam")])
def test_normalisation_equals_the_published_processor(name, model_type, fetch_model):
    directory = fetch_model(name, with_weights=False)
    processor = transformers.AutoImageProcessor.from_pretrained(directory)
    preprocessor = ImagePreprocessor.from_pretrained(directory, model_type, CPU)
    image = make_smooth_image(32, 32)

    actual = preprocessor.normalise(torch.from_numpy(image))

    expected = processor(PIL.Image.fromarray(image), do_resize=False, do_pad=False).pixel_values
    torch.testing.assert_close(actual, torch.as_tensor(np.asarray(expected)))


def test_siglip_tokens_equal_the_published_processor(monkeypatch, fetch_model):
    directory = fetch_model(SIGLIP_ID, with_weights=False)
    config = transformers.SiglipTextConfig(hidden_size=8, intermediate_size=8, num_hidden_layers=1, vocab_size=256_000)
    config.num_attention_heads = 1
    monkeypatch.setattr(encoders, "load_pretrained", lambda *_: transformers.SiglipTextModel(config))
    encoder = TextEncoder(directory, "cpu")
    inputs = capture_inputs(next(each for each in encoder.model.modules() if isinstance(each, torch.nn.Embedding)))
    texts = ["red cup close-up", ""]

    encoder(texts)

    processor = transformers.AutoProcessor.from_pretrained(directory)
    assert inputs[0].tolist() == processor(text=texts, padding="max_length", max_length=64).input_ids
