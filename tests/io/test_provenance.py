import os
import shutil
import threading
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scene4d.io import provenance
from scene4d.io.provenance import (
    Provenance,
    claim_directory,
    fingerprint_path,
    fingerprint_values,
    lock_directory,
    read_provenance,
)
from scene4d.utils.errors import UserError


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "tree"
    (root / "images").mkdir(parents=True)
    (root / "calibration.json").write_text("[500, 500]")
    for index in range(12):
        (root / f"images/{index}.raw").write_bytes(bytes([index]) * 100)
    return root


def test_fingerprint_ignores_location_times_hidden_files_runs_and_link_cycles(tree, tmp_path):
    copy = shutil.copytree(tree, tmp_path / "copy")
    os.utime(copy / "calibration.json", (0, 0))
    (copy / ".DS_Store").write_text("x")
    (copy / "images/loop").symlink_to(copy)
    (copy / "images/self").symlink_to(copy / "images/self")
    (copy / "run").mkdir()
    (copy / "run/provenance.json").write_text("{}")

    assert fingerprint_path(copy) == fingerprint_path(tree)
    assert fingerprint_path(tmp_path / "absent") is None


def test_fingerprint_follows_linked_directory(tree, tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links/images").symlink_to(tree / "images")
    before = fingerprint_path(tmp_path / "links")
    (tree / "images/3.raw").write_bytes(bytes(100))
    assert fingerprint_path(tmp_path / "links") != before


@given(st.binary(min_size=1, max_size=20_000), st.data())
def test_fingerprint_changes_with_any_bit_of_small_file(tmp_path_factory, content, data):
    path = tmp_path_factory.mktemp("file") / "file"
    path.write_bytes(content)
    before = fingerprint_path(path)
    changed = bytearray(content)
    changed[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(changed)
    assert fingerprint_path(path) != before


def test_sampled_fingerprint_sees_one_changed_weight_of_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "_MAX_READ_BYTES", 16_384)
    path = tmp_path / "model.ckpt"
    weights = {"encoder": torch.zeros(500_000), "head": torch.zeros(500_000)}
    fingerprints = []
    for value in (0, 1):
        weights["encoder"][123_456] = value
        torch.save(weights, path)
        fingerprints.append(fingerprint_path(path))
    assert zipfile.is_zipfile(path)
    assert fingerprints[0] != fingerprints[1]


@pytest.mark.parametrize(("limit_name", "limit"), [("_MAX_READ_BYTES", 16_384), ("_MAX_READ_FILES", 2)])
def test_edit_outside_the_samples_is_a_change_and_a_copy_is_not(tmp_path, monkeypatch, limit_name, limit):
    monkeypatch.setattr(provenance, limit_name, limit)
    root = tmp_path / "data"
    root.mkdir()
    for name in "abc":
        (root / name).write_bytes(bytes(100_000))
        os.utime(root / name, (0, 0))

    def make_record(path, with_times=True):
        return provenance.Provenance(inputs={"data.root": fingerprint_path(path, with_times=with_times)})

    stored = make_record(root)
    stored_without_times = make_record(root, with_times=False)
    copy = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy)
    assert not stored.find_changes(make_record(root))
    assert not stored.find_changes(make_record(copy))
    assert not stored_without_times.find_changes(make_record(root))

    (root / "b").write_bytes(bytes(50_000) + b"1" + bytes(49_999))
    assert not stored_without_times.find_changes(make_record(root, with_times=False))
    assert [change.key for change in stored.find_changes(make_record(root))] == ["data.root"]


def test_hub_revision_follows_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert provenance.get_hub_revision("owner/name") is None
    assert provenance.get_hub_revision("../no such model") is None
    repository = tmp_path / "models--owner--name"
    (repository / "refs").mkdir(parents=True)
    for commit in ("a" * 40, "b" * 40):
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "snapshots" / commit / "config.json").write_text("{}")
        (repository / "refs/main").write_text(commit)
        assert provenance.get_hub_revision("owner/name") == commit


def test_sampled_tree_still_sees_every_name_and_its_calibration(tree, monkeypatch):
    monkeypatch.setattr(provenance, "_MAX_READ_FILES", 4)
    fingerprints = {fingerprint_path(tree)}
    (tree / "calibration.json").write_text("[500, 501]")
    fingerprints.add(fingerprint_path(tree))
    for index in range(12):
        (tree / f"images/{index}.raw").rename(tree / f"images/{index}a.raw")
        fingerprints.add(fingerprint_path(tree))
    assert len(fingerprints) == 14


def test_value_fingerprint_depends_on_content_type_and_shape():
    matrix = np.eye(2, dtype=np.float32)
    assert fingerprint_values({"a": matrix, "b": 1}) == fingerprint_values({"b": 1, "a": torch.eye(2)})
    variants = [matrix, 2 * matrix, matrix.ravel(), matrix.astype(np.float64), b"", None]
    assert len({fingerprint_values(value) for value in variants}) == len(variants)


def test_changes_name_keys_and_skip_inputs_that_one_record_lacks():
    stored = Provenance.create({"window": {"size": (4, 2)}, "seed": 0}, {"weights": "a", "images": None})
    current = Provenance.create({"window": {"size": [4, 3]}, "seed": 0}, {"weights": "b", "images": "c"})
    assert list(map(str, stored.find_changes(current))) == [
        "window.size was [4, 2], now [4, 3]",
        "the content of weights has changed",
    ]
    assert Provenance.from_dict(stored.to_dict(), "file") == stored
    with pytest.raises(UserError, match="Update scene4d"):
        Provenance.from_dict({"version": 2, "new": 1}, "file")


def test_intermediates_are_reused_only_with_matching_record(tmp_path):
    first = Provenance.create({"window": 4})
    second = Provenance.create({"window": 5})
    with claim_directory(tmp_path, second, "*.bin", "Choose another."):
        pass  # nothing is written, so the next claim replaces the record
    with claim_directory(tmp_path, first, "*.bin", "Choose another."):
        (tmp_path / "0.bin").touch()
        with pytest.raises(UserError, match="Another process"), lock_directory(tmp_path):
            pass

    with pytest.raises(UserError, match="window was 4, now 5"), claim_directory(tmp_path, second, "*.bin", ""):
        pass
    (tmp_path / "provenance.json").unlink()
    with pytest.raises(UserError, match=r"no provenance\.json"), claim_directory(tmp_path, first, "*.bin", ""):
        pass
    with claim_directory(tmp_path, first, "*.bin", "", migrated=first):
        assert read_provenance(tmp_path) == first


def test_waiting_lock_is_acquired_after_release(tmp_path):
    events = []

    def acquire_lock():
        with lock_directory(tmp_path, wait=True):
            events.append("acquired")

    thread = threading.Thread(target=acquire_lock)
    with lock_directory(tmp_path):
        thread.start()
        thread.join(0.1)
        events.append("releasing")
    thread.join()
    assert events == ["releasing", "acquired"]
