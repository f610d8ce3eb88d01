import dataclasses

import numpy as np
import PIL.Image
import pytest
import torch

from scene4d.datamodules.generated.room import CLASSES
from scene4d.freeocc.semantics.language import Language
from scene4d.freeocc.semantics.saved import FrameFiles, LabelImages, SavedFeatures
from scene4d.utils.errors import UserError
from tests.support.rooms import get_small_room


def get_frame(name):
    return dataclasses.replace(get_small_room()[0], name=name)


def compute_pixel_names(semantics, frame):
    """Return each pixel's class name, or "" where it is unlabelled."""
    segments = semantics.segment(frame).resize(160, 120)
    labels = (segments.embeddings @ semantics.language.embeddings.T).argmax(1).numpy()
    return np.where(segments.ids < 0, "", np.array(semantics.language.names)[labels[segments.ids]])


def make_stripes(values):
    return np.repeat(values, 20)[None].repeat(60, 0)


def test_label_images_with_a_palette_a_comment_and_merged_names(tmp_path):
    image = PIL.Image.fromarray(make_stripes(np.uint8([0, 1, 2, 255])))
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    image.save(tmp_path / "frame000007.PNG", "PNG")
    (tmp_path / "classes.txt").write_bytes("\ufeff# my classes\r\nwall\r\nDesk\r\ntable\r\n\r\n".encode())

    semantics = LabelImages(str(tmp_path), rename={"desk": "Table"})

    assert semantics.language.names == ("wall", "table")
    assert compute_pixel_names(semantics, get_frame("7"))[0, 20::40].tolist() == ["wall", "table", "table", ""]
    assert semantics.segment(get_frame("8")) is None
    with pytest.raises(UserError, match="unknown class 2"):
        LabelImages(str(tmp_path), names=["a", "b"]).segment(get_frame("7"))


def test_label_minus_one_is_unlabelled():
    frame = dataclasses.replace(get_frame("0"), labels=make_stripes(np.int16([-1, 0, 1, 255])))

    names = compute_pixel_names(LabelImages(names=["wall", "floor"]), frame)

    assert names[0, 20::40].tolist() == ["", "wall", "floor", ""]


def test_rotated_label_image_is_rejected(tmp_path):
    PIL.Image.fromarray(np.zeros((80, 60), np.uint8)).save(tmp_path / "0.png")

    with pytest.raises(UserError, match="60x80 pixels, but its colour image has 160x120"):
        LabelImages(str(tmp_path), names=["wall"]).segment(get_frame("0"))


def test_files_are_matched_by_name_then_by_an_unambiguous_number(tmp_path):
    for stem in ("0001_cam0", "0002_cam0", "7_label", "7_preview", "label_1403636579763555584"):
        (tmp_path / f"{stem}.png").touch()
    files = FrameFiles(str(tmp_path), ".png")

    assert files.find_file(get_frame("0001_cam0")).stem == "0001_cam0"
    assert files.find_file(get_frame("1403636579763555584")).stem == "label_1403636579763555584"
    assert files.find_file(get_frame("1403636579763555585")) is None
    with pytest.raises(UserError, match=r"7_label\.png and 7_preview\.png"):
        files.find_file(get_frame("7"))


def test_saved_features_recover_their_classes(tmp_path):
    frame = get_frame("0")
    vectors = np.random.default_rng(0).normal(size=(len(CLASSES), 32))
    np.save(tmp_path / "0.npy", vectors[frame.labels].astype(np.float16))
    np.savez(tmp_path / "text.npz", **dict(zip(CLASSES, vectors, strict=True)))

    semantics = SavedFeatures(str(tmp_path), str(tmp_path / "text.npz"))

    assert (compute_pixel_names(semantics, frame) == np.array(CLASSES)[frame.labels]).mean() > 0.9
    np.save(tmp_path / "0.npy", np.zeros((32, 8, 8)))
    with pytest.raises(UserError, match=r"expected \[height, width, 32\]"):
        semantics.segment(frame)


def test_equal_names_in_different_embedding_spaces_are_incompatible():
    names = ["wall", "floor"]

    assert Language.closed(names).is_compatible_with(Language(names, torch.eye(2)))
    assert not Language.closed(names).is_compatible_with(Language(names, torch.eye(2).flip(0)))
    assert not Language.closed(names).is_compatible_with(Language(names, torch.eye(3)[:2]))
