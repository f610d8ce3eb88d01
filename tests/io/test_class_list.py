import pytest
from hypothesis import given
from hypothesis import strategies as st

from scene4d.io.class_list import read_class_names
from scene4d.utils.errors import UserError

NAMES = ["wall", "2 seater sofa", "café table", "building, edifice", "walker #1"]


def read_text_as_class_list(directory, text):
    (directory / "classes.txt").write_bytes(text.encode())
    return read_class_names(directory / "classes.txt")


@pytest.mark.parametrize(
    "text",
    [
        "wall\nfloor\nchair",
        "\ufeffwall\r\nfloor\r\nchair\r\n\r\n\r\n",
        "# my classes\n\nwall\n# furniture\nfloor  # also carpets\nchair\n",
        '"wall",\n"floor",\n"chair",\n',
        "0 wall\n\n1 floor\n2 chair",
        "id,name\n2,chair\n0,wall\n1,floor",
        "wall: 0\nfloor: 1\nchair: 2",
    ],
)
def test_comments_and_indices_do_not_shift_the_classes(tmp_path, text):
    assert read_text_as_class_list(tmp_path, text) == ["wall", "floor", "chair"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name\nwall\nfloor", "line 1: 'name' may be a header"),
        ("NYU 40 classes\nwall\nfloor", "line 1: .* may be a header"),
        ("Second floor office\nwall\nfloor", "line 1: .* may be a header"),
        ("office\n------\nwall\nfloor", "line 1: .* may be a header"),
        ("```\nwall\nfloor\n```", "line 1: .* may be a header"),
        ("wall\n\nfloor", "line 2 is blank"),
        ("\nwall\nfloor", "line 1 is blank"),
        ("1 wall\n2 floor", r"must be 0 to 1, each once, got \[1, 2\]"),
        ("0 wall\nfloor\n1 chair", "line 2: 'floor' has no class index"),
        ("wall, floor, chair", "one class name per line"),
        ("0,wall,checked\n1,floor,checked", "no further columns"),
        ("wall\0\nfloor", "line 1: .* control character"),
        ("# nothing\n", "no class names"),
    ],
)
def test_ambiguous_list_is_rejected_with_its_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_text_as_class_list(tmp_path, text)


def test_other_encoding_is_rejected(tmp_path):
    (tmp_path / "classes.txt").write_bytes("café\nwall".encode("cp1252"))
    with pytest.raises(UserError, match="not a UTF-8 class list"):
        read_class_names(tmp_path / "classes.txt")


@given(st.permutations(NAMES), st.sets(st.integers(0, len(NAMES))), st.sampled_from(["\n", "\r\n", "\r"]))
def test_comment_lines_at_any_position_leave_the_names_unchanged(tmp_path_factory, names, positions, newline):
    lines = list(names)
    for position in sorted(positions, reverse=True):
        lines.insert(position, "# comment")

    assert read_text_as_class_list(tmp_path_factory.mktemp("classes"), newline.join(lines)) == names
