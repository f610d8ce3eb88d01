import dataclasses
import inspect
import shutil

import numpy as np
import PIL.Image
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.sam.modeling_sam import SamVisionAttention

from scene4d.datamodules.indoor.images import read_colour
from scene4d.freeocc import Segmenter
from scene4d.freeocc.semantics import encoders, pretrained
from scene4d.freeocc.semantics.encoders import PatchEncoder, TextEncoder
from scene4d.freeocc.semantics.language import Language, PromptConfig
from scene4d.freeocc.semantics.patch_grids import compute_tiled_grid_shape, make_sliding_windows, merge_windows
from scene4d.freeocc.semantics.pooled import PooledSemantics
from scene4d.freeocc.semantics.quantisation import quantise_linear_layers
from scene4d.freeocc.semantics.trident import Trident
from scene4d.freeocc.storage import load_map, save_map
from scene4d.io.class_list import read_class_names
from scene4d.utils.errors import UserError
from tests.support.rooms import build_mapper, get_small_room


def make_trident(models, kind="siglip", **options):
    options = {"patches": 24, "window": 4, "stride": 2} | options
    return Trident(models[kind], models["dino"], models["sam"], ["{}"], device="cpu", **options)


def test_default_semantics_label_a_real_image(real_data, fetch_model):
    directory = real_data / "indoor/nyu_labelled"
    path = sorted((directory / "images").iterdir())[1]
    ground_truth = np.asarray(PIL.Image.open(directory / f"labels/{path.stem}.png"))
    is_labelled = ground_truth != 255
    present_classes = np.unique(ground_truth[is_labelled])
    names = np.array(read_class_names(directory / "classes.txt"))

    defaults = inspect.signature(PooledSemantics).parameters
    semantics = PooledSemantics(fetch_model(defaults["model"].default), fetch_model(defaults["dino"].default))

    labels = Segmenter(semantics).label(read_colour(path), [*names[present_classes].tolist(), "elephant"])

    assert (np.append(present_classes, 254)[labels] == ground_truth)[is_labelled].mean() > 0.6


@given(st.tuples(st.integers(1, 40), st.integers(1, 40)), st.integers(2, 14))
def test_merging_sliding_windows_restores_the_grid(grid_shape, window_size):
    features = torch.rand(*grid_shape, 2)
    windows = make_sliding_windows(grid_shape, window_size, window_size // 2)
    tiles = torch.stack([features[window] for window in windows])

    torch.testing.assert_close(merge_windows(tiles, windows, grid_shape), features)


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_text_encoder_equals_the_full_model(models, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models[kind])
    token_ids = torch.tensor(tokenizer(["a cup"], padding="max_length", max_length=32).input_ids)
    expected = transformers.AutoModel.from_pretrained(models[kind]).get_text_features(token_ids).pooler_output

    torch.testing.assert_close(TextEncoder(models[kind], "cpu")(["a cup"]), F.normalize(expected, dim=1))


def test_mean_siglip_value_equals_its_image_embedding_under_uniform_attention(models):
    encoder = PatchEncoder(models["siglip"], torch.device("cpu"))
    image = get_small_room()[0].image[:32, :32]
    encoder.tower.head.attention.in_proj_weight[:32] = 0  # the query and key projections
    expected = encoder.model(torch.from_numpy(image).permute(2, 0, 1)[None] / 127.5 - 1).pooler_output

    values = encoder.encode_windows(image, (4, 4), make_sliding_windows((4, 4), 4, 1)).values

    actual = encoder.project_values(values.mean((1, 2)))
    torch.testing.assert_close(actual, F.normalize(expected, dim=1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_trident_adds_the_masks_that_overlap_their_prompts(models, kind, monkeypatch):
    trident = make_trident(models, kind)
    image = get_small_room()[0].image
    predict_masks = trident._predict_masks
    prompts = []

    def return_prompts_as_masks(regions, sam_features):
        assert predict_masks(regions, sam_features).shape == (len(regions), *regions[0].shape)
        prompts.extend(regions)
        return regions

    monkeypatch.setattr(trident, "_predict_masks", return_prompts_as_masks)
    refined = trident.segment_image(image)
    trident.refine = False
    coarse = trident.segment_image(image)

    assert len(refined.embeddings) == len(coarse.embeddings) + len(prompts)
    assert (refined.ids[prompts[0]] == len(coarse.embeddings)).all()
    torch.testing.assert_close(refined.embeddings.norm(dim=1), torch.ones(len(refined.embeddings)))


def test_trident_affinity_equals_the_attention_of_sam(models):
    trident = make_trident(models)
    attention = trident.sam.vision_encoder.layers[-1].attn
    for parameter in trident.sam.vision_encoder.parameters():
        parameter.normal_(std=0.5)
    inputs = []
    attention.register_forward_pre_hook(lambda _module, _args, kwargs: inputs.append(kwargs), with_kwargs=True)

    _, affinity, (rows, columns) = trident._encode_with_sam(get_small_room()[0].image)

    expected = SamVisionAttention.forward(attention, **inputs[0])[1].sum(0)[: rows * columns, : rows * columns]
    assert torch.cosine_similarity(affinity, expected * (affinity > 0)).median() > 0.99


def test_float16_gives_the_same_embeddings_as_float32(models, monkeypatch):
    image = get_small_room()[0].image
    results = []
    for dtype in (torch.float32, torch.float16):
        for module in (encoders, pretrained):
            monkeypatch.setattr(module, "get_inference_dtype", lambda _, dtype=dtype: dtype)
        all_semantics = (PooledSemantics(models["siglip"], models["dino"], device="cpu"), make_trident(models))
        results.append(torch.cat([semantics.segment_image(image).embeddings[:300] for semantics in all_semantics]))

    assert (results[0] * results[1]).sum(1).min() > 0.99


def test_saved_map_encodes_new_text_identically_and_redundant_views_are_not_segmented(models, tmp_path):
    semantics = PooledSemantics(models["siglip"], models["dino"], device="cpu")
    frame = get_small_room()[0]
    nearby_frame = dataclasses.replace(
        frame, index=1, world_from_camera=frame.world_from_camera + np.eye(4, k=3) * 0.11
    )

    scene_map = build_mapper([frame, nearby_frame], semantics=semantics, novelty=0).map
    save_map(tmp_path / "map.safetensors", scene_map)

    assert [keyframe.segments is not None for keyframe in scene_map.keyframes] == [True, False]
    torch.testing.assert_close(load_map(tmp_path, "cpu").language.embed(["zebra"]), semantics.language.embed(["Zebra"]))


def test_damaged_vocabulary_cache_is_rebuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    encoded_texts = []

    def encode_texts(_language, texts, _prompt_config):
        encoded_texts.extend(texts)
        return torch.eye(2)

    def get_embeddings():
        return Language(["wall", "floor"], None, PromptConfig("owner/model", ("{}",))).embeddings

    monkeypatch.setattr(Language, "_encode_texts", encode_texts)
    get_embeddings()
    get_embeddings()
    assert encoded_texts == ["wall", "floor"]
    (cache_path,) = (tmp_path / "scene4d").iterdir()
    cache_path.write_bytes(cache_path.read_bytes()[:-4])

    torch.testing.assert_close(get_embeddings(), torch.eye(2))
    assert encoded_texts == ["wall", "floor"] * 2


def test_wrong_or_missing_model_is_named(tmp_path, models):
    with pytest.raises(UserError, match="Cannot load the model"):
        PooledSemantics(str(tmp_path), models["dino"])
    with pytest.raises(UserError, match="is a sam model"):
        PooledSemantics(models["sam"], models["dino"])


def test_model_with_missing_weights_is_rejected(tmp_path, models):
    weights_path = shutil.copytree(models["clip"], tmp_path / "clip") / "model.safetensors"
    weights = safetensors.torch.load(weights_path.read_bytes())
    del weights["visual_projection.weight"]
    safetensors.torch.save_file(weights, weights_path, {"format": "pt"})

    with pytest.raises(UserError, match=r"lacks 1 weights, such as visual_projection\.weight"):
        PatchEncoder(str(tmp_path / "clip"), torch.device("cpu"))


@pytest.mark.parametrize(("key", "value"), [("stride", 5), ("segments", 40_000), ("novelty", -1), ("patches", 0)])
def test_setting_out_of_range_is_named(models, key, value):
    with pytest.raises(UserError, match=f"semantics.{key} must be .* got {value}"):
        make_trident(models, **{key: value})


@pytest.mark.parametrize("has_bias", [True, False])
def test_int8_layer_matches_float64_for_tokens_and_columns_of_any_magnitude(has_bias):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(512, 256, has_bias)).requires_grad_(False)
    network[0].weight[:, 0] *= 30
    tokens = torch.randn(2, 4, 512) * torch.tensor([0, 1e-2, 1, 1e3])[:, None]
    tokens[..., 0] /= 30
    bias = network[0].bias if has_bias else 0
    expected = tokens.double() @ network[0].weight.double().T

    quantise_linear_layers(network)

    errors = (network(tokens) - bias - expected).norm(dim=-1)
    assert (errors <= 0.02 * expected.norm(dim=-1) + 1e-6).all()


def test_region_embedding_with_a_uniform_mask_equals_the_image_embedding_of_siglip(models):
    encoder = PatchEncoder(models["siglip"], torch.device("cpu"))
    image = get_small_room()[0].image[:32, :32]
    encoder.tower.head.attention.in_proj_weight.normal_()
    encoder.tower.head.attention.in_proj_bias.normal_()
    expected = encoder.model(torch.from_numpy(image).permute(2, 0, 1)[None] / 127.5 - 1).pooler_output

    actual = encoder.embed_region(image, torch.ones(4, 4))

    torch.testing.assert_close(actual, F.normalize(expected[0], dim=0), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("image_shape", "expected"), [((480, 640), (21, 28)), ((360, 540), (21, 28)), ((1280, 720), (28, 21))]
)
def test_common_aspect_ratios_take_four_tiles(image_shape, expected):
    assert compute_tiled_grid_shape(image_shape, 3, 14) == expected
    assert len(make_sliding_windows(expected, 14, 14)) == 4


def test_map_is_not_queried_or_continued_with_changed_weights(models):
    current = Language(["wall", "floor"], None, PromptConfig(models["siglip"], ("{}",)), "cpu")
    stored = Language(current.names, current.embeddings.roll(1, 1), current.prompt_config, "cpu")

    assert not current.is_compatible_with(stored)
    with pytest.raises(UserError, match="has changed since this map was made"):
        stored.embed(["zebra"])
