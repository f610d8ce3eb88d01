"""Open-vocabulary queries, with networks replaced by exact ones: each text and each painted colour has its own axis."""

import dataclasses
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from scene4d.freeocc.query import MapIndex
from scene4d.freeocc.query.parsing import Query, parse_query
from scene4d.freeocc.semantics.interface import Segments
from scene4d.freeocc.semantics.language import Language, PromptConfig
from scene4d.freeocc.semantics.lexicon import load_lexicon
from scene4d.freeocc.storage import load_map, save_map
from scene4d.geometry.cameras import Camera
from scene4d.io.indoor import Frame
from scene4d.utils.errors import UserError
from tests.support.rooms import build_mapper

CHANNEL_COUNT = 400
AXES = defaultdict(lambda: len(AXES) + 1)
RED, YELLOW, BLUE = (220, 20, 20), (230, 220, 20), (20, 20, 220)


def embed_surface(**similarities):
    """Return a unit embedding with the given cosine to each word."""
    embedding = torch.zeros(CHANNEL_COUNT)
    for word, similarity in similarities.items():
        embedding[AXES[word.replace("_", " ")]] = similarity
    embedding[0] = (1 - embedding.square().sum()).sqrt()
    return embedding


@pytest.fixture(autouse=True)
def exact_text_encoder(monkeypatch):
    def encode_texts(_language, texts, _prompt_config):
        return F.one_hot(torch.tensor([AXES[text] for text in texts]), CHANNEL_COUNT).float()

    monkeypatch.setattr(Language, "_encode_texts", encode_texts)


class ColourEncoder:
    """Embeds a crop by the colour under its mask."""

    tile_size = 14
    patch_size = 4

    def __init__(self, embeddings_by_colour):
        self.embeddings_by_colour = embeddings_by_colour
        self.call_count = 0

    def embed_region(self, image, mask):
        self.call_count += 1
        colour = np.median(image[2::4, 2::4][mask.numpy() == 1], axis=0)
        return self.embeddings_by_colour[min(self.embeddings_by_colour, key=lambda key: np.abs(colour - key).sum())]


def build_scene(blocks, crop_embeddings, names=("floor", "wall", "cup", "stool", "plant")):
    """Map blocks 0.2 m high, seen from 2 m above. Each is (columns, colour, segment embedding); a pixel is 1 cm."""
    depth = np.full((120, 240), 2, np.float32)
    image = np.full((120, 240, 3), 128, np.uint8)
    ids = np.zeros((120, 240), int)
    for index, (columns, colour, _) in enumerate(blocks, 1):
        rows = slice(40, 40 + min(columns.stop - columns.start, 40))
        depth[rows, columns] = 1.8
        image[rows, columns] = colour
        ids[rows.start - 8 : rows.stop + 8, columns.start - 8 : columns.stop + 8][:] += index * (
            ids[rows.start - 8 : rows.stop + 8, columns.start - 8 : columns.stop + 8] == 0
        )  # segments spread onto the floor
    embeddings = torch.stack([embed_surface(floor=0.12), *(embedding for *_, embedding in blocks)])
    language = Language(names, None, PromptConfig(".", ("{}",)), "cpu")
    language.image_encoder = ColourEncoder(crop_embeddings)
    semantics = SimpleNamespace(language=language, novelty=0, segment=lambda _: Segments(ids, embeddings))
    world_from_camera = np.diag([1.0, -1, -1, 1])
    world_from_camera[2, 3] = 2
    frame = Frame(0, 0, image, Camera.pinhole(180, 180, 119.5, 59.5, 240, 120), depth, world_from_camera)
    return build_mapper([frame], semantics=semantics).map


@pytest.mark.parametrize(("similarity", "is_found"), [(0.05, False), (0.1, False), (0.14, True)])
def test_query_must_beat_the_vocabulary_by_a_margin(similarity, is_found):
    embedding = embed_surface(stool=0.1, zebra=similarity)
    scene_map = build_scene([(slice(100, 140), RED, embedding)], {RED: embedding})

    assert bool(MapIndex(scene_map).find("zebra")) == is_found


def test_crops_reject_a_match_of_the_segments_and_rename_the_object():
    scene_map = build_scene(
        [(slice(100, 140), RED, embed_surface(trash_can=0.12, plant=0.1))], {RED: embed_surface(flower_pot=0.16)}
    )
    index = MapIndex(scene_map)

    assert index.compute_probabilities("trash can").max() > 0.8
    assert index.find("trash can") == []
    assert [each.label for each in index.list_objects(verify=False)] == ["plant"]
    assert [each.label for each in index.list_objects()] == ["flower pot"]


def test_synonym_hypernym_and_function_find_the_same_object():
    embedding = embed_surface(stool=0.14)
    index = MapIndex(build_scene([(slice(100, 140), RED, embedding)], {RED: embedding}))
    (stool,) = index.list_objects()

    for text in ("bar stools", "furniture", "Somewhere to sit?", "find me a red stool", "stool on the floor"):
        assert [(each.object_id, each.label) for each in index.find(text)] == [(stool.id, "stool")], text
    for text in ("sofa", "appliance", "something to drink from", "blue stool", "stool under the floor"):
        assert index.find(text) == [], text


def test_crops_overrule_the_colour_of_the_surface():
    scene_map = build_scene(
        [(slice(100, 140), RED, embed_surface(stool=0.14))], {RED: embed_surface(stool=0.14, blue_stool=0.16)}
    )

    assert MapIndex(scene_map).find("stool")
    assert MapIndex(scene_map).find("red stool") == []


def test_match_of_an_impossible_size_is_rejected():
    embedding = embed_surface(cup=0.14)

    assert MapIndex(build_scene([(slice(100, 116), RED, embedding)], {RED: embedding})).find("cup")
    assert not MapIndex(
        build_scene([(slice(100, 116), RED, embed_surface(bed=0.14))], {RED: embed_surface(bed=0.14)})
    ).find("bed")


def test_colour_word_separates_two_cups_with_one_embedding():
    embedding = embed_surface(cup=0.14)
    scene_map = build_scene([(slice(108, 120), RED, embedding), (slice(120, 132), YELLOW, embedding)], {RED: embedding})

    for text, expected_x in (("red cup", -0.06), ("yellow cup", 0.06)):
        (instance,) = MapIndex(scene_map, 0.005).find(text)
        np.testing.assert_allclose(instance.position, [expected_x, 0.14, 0.2], atol=0.02)


def test_segment_that_extends_onto_the_floor_does_not_merge_two_objects():
    embedding = embed_surface(stool=0.14)
    scene_map = build_scene([(slice(70, 110), RED, embedding), (slice(126, 166), RED, embedding)], {RED: embedding})

    instances = MapIndex(scene_map).find("stool")

    np.testing.assert_allclose(sorted(each.position[0] for each in instances), [-0.3, 0.26], atol=0.03)


def test_parts_with_different_segments_are_one_instance_if_their_crops_agree():
    blocks = [
        (slice(90, 120), RED, embed_surface(coffee_machine=0.12, plant=0.05)),
        (slice(120, 150), RED, embed_surface(cup=0.12, coffee_machine=0.1)),
    ]
    index = MapIndex(build_scene(blocks, {RED: embed_surface(coffee_machine=0.16)}))

    (instance,) = index.find("coffee machine")
    (machine,) = index.list_objects()

    assert instance.object_id == machine.id
    np.testing.assert_allclose(machine.box.extent[:2], [0.6, 0.3], atol=0.05)


def test_crop_embeddings_are_computed_once_and_saved_with_the_map(tmp_path):
    embedding = embed_surface(stool=0.14)
    scene_map = build_scene([(slice(100, 140), BLUE, embed_surface(stool=0.11))], {BLUE: embedding})
    assert scene_map.language.image_encoder.call_count == 0
    MapIndex(scene_map).find("stool")
    save_map(tmp_path / "map.safetensors", dataclasses.replace(scene_map))

    (stool,) = MapIndex(load_map(tmp_path, "cpu")).list_objects()  # the model "." has no image encoder to load

    assert scene_map.language.image_encoder.call_count == 1
    np.testing.assert_allclose(stool.embedding, embedding, atol=1e-3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Cup on top of the table", Query("cup", "on", Query("the table"))),
        ("where is the box that is under a desk?", Query("the box", "under", Query("a desk"))),
        ("cup on table next to door", Query("cup", "on", Query("table", "near", Query("door")))),
        ("something to type on", Query("something to type on")),
        ("something to turn on the light", Query("something to turn on the light")),
        ("walk-in closet", Query("walk in closet")),
        ("Clip-on lamp", Query("clip on lamp")),
    ],
)
def test_query_is_split_at_its_relations(text, expected):
    assert parse_query(text, ("clip-on lamp",)) == expected


def test_query_with_too_many_relations_is_refused():
    with pytest.raises(UserError, match="more than 3 relations"):
        parse_query("cup" + " near cup" * 1000, ())


def test_lexicon_refers_only_to_its_own_nouns():
    lexicon = load_lexicon()
    nouns = [lexicon.find_noun(name) for name in lexicon.names]
    references = {name for noun in nouns for name in noun.parents + noun.parts}
    references |= {name for _, names in lexicon._functions for name in names}

    assert [noun.name for noun in nouns] == list(lexicon.names)
    assert {name for name in references if not lexicon.list_hyponyms(name)} == set()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("somewhere to wash the dishes", "dishwasher"),
        ("something to write on", "paper"),
        ("what can I cut with", "knife"),
    ],
)
def test_longest_phrase_selects_the_function(text, expected):
    assert load_lexicon().find_nouns_for_function(text)[0] == expected
