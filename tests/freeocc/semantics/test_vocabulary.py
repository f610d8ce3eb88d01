import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scene4d.datamodules.generated.room import CLASSES
from scene4d.freeocc.semantics.language import Language
from scene4d.freeocc.semantics.vlm_vocabulary import VlmTagger, parse_names
from scene4d.freeocc.vocabulary_selection import select_confident_words, select_vocabulary
from scene4d.utils.errors import UserError
from tests.support.rooms import build_mapper, get_small_room

NAMES = st.lists(st.sampled_from(["sofa", "coffee table", "tv", "café chair", "hand rail"]), min_size=1, unique=True)


def test_visible_classes_are_selected_by_decreasing_area():
    frame = get_small_room()[0]
    scene_map = build_mapper([frame]).map
    pixel_areas = torch.from_numpy(frame.depth / 128).flatten() ** 2  # the focal length is 128 pixels
    class_areas = torch.from_numpy(frame.labels).flatten().bincount(pixel_areas).tolist()
    visible_areas = {CLASSES[index]: area for index, area in enumerate(class_areas) if area}

    selected = select_vocabulary(scene_map)

    large_classes = {name for name, area in visible_areas.items() if area > 0.05}
    assert large_classes <= set(selected) <= set(visible_areas) < set(CLASSES)
    assert selected[0] == max(visible_areas, key=visible_areas.get)
    assert select_vocabulary(dataclasses.replace(scene_map, language=Language.closed(CLASSES)), ["wall"]) == ["wall"]


def test_word_with_a_small_margin_or_a_small_area_is_not_selected():
    similarities = torch.tensor([[0.2, 0.1, 0, 0], [0.15, 0.152, 0, 0], [0, 0, 0.2, 0], [0, 0, 0, 0.2]])

    assert select_confident_words(similarities, torch.tensor([1, 2, 0.001, 3])) == [3, 0]


@given(
    NAMES,
    st.sampled_from(["{}", "A {}", "- {}", "3. {}", "* **{}**", '"{}"', "{} (on the left)", "two {}"]),
    st.sampled_from([", ", "\n", "; ", " and "]),
    st.sampled_from(["{}.", "Objects: {}", "```json\n[{}]\n```", "<think>a bed, maybe</think>{}"]),
)
def test_names_are_parsed_from_each_list_format(names, item_format, separator, answer_format):
    answer = answer_format.format(separator.join(item_format.format(name.title()) for name in [*names, names[0]]))

    assert parse_names(answer) == names


@given(st.text())
def test_any_answer_gives_only_short_names(answer):
    assert all(name.strip() == name and 0 < len(name.split()) <= 3 for name in parse_names(answer))


def test_answers_are_merged_over_images(monkeypatch):
    monkeypatch.setattr(VlmTagger, "generate_answer", lambda _self, answer: answer)
    answers = ["Chairs, a lamp.", "lamp, chair, floor", "It is a rather dark room."]

    names = VlmTagger.__new__(VlmTagger).build_vocabulary(answers)

    assert names == ["wall", "floor", "ceiling", "lamp", "chair"]


def test_directory_without_a_vlm_is_named(tmp_path):
    with pytest.raises(UserError, match="Cannot load the vision-language model"):
        VlmTagger(str(tmp_path))
