"""A local copy of the dataset's repository. Nothing is downloaded."""

import io
import json
import zipfile
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from scene4d.io.files import wrap_read_errors
from scene4d.utils.errors import UserError, import_extra

_FEATURE_COLUMNS = ["chunk_path", "clip_files_in_zip"]


@cache
def import_devkit_module(name: str) -> ModuleType:
    """Import a module of the official package, `physical_ai_av`."""
    return import_extra(f"physical_ai_av.{name}", "pai")


class DatasetSnapshot:
    """Each feature, such as a camera or `egomotion`, has one Parquet file or ZIP archive per chunk of clips."""

    def __init__(self, root: Path) -> None:
        pandas = import_extra("pandas", "pai")
        for name in ("features.csv", "clip_index.parquet"):
            if not (root / name).is_file():
                raise UserError(f"{root} has no {name}. data.root must be a copy of the dataset's repository.")
        self.root = root
        with wrap_read_errors(root / "features.csv", "the dataset's list of features"):
            table = pandas.read_csv(root / "features.csv", index_col="feature")
            self.features = table[_FEATURE_COLUMNS].to_dict("index")

    def read_clip_table(self) -> Any:
        """Return a DataFrame of `chunk` and `split`, indexed by clip id."""
        table = _read_parquet(self.root / "clip_index.parquet")
        splits_path = self.root / "splits/default.parquet"
        if splits_path.is_file():
            table["split"] = _read_parquet(splits_path)["split"]
        return table

    def get_chunk_path(self, feature: str, chunk: int) -> Path:
        """Return the path of a feature's file for `chunk`, which need not exist."""
        if feature not in self.features:
            raise UserError(f"{self.root / 'features.csv'} does not list the feature {feature}.")
        return self.root / self.features[feature]["chunk_path"].format(chunk_id=chunk)

    def has_chunk(self, feature: str, chunk: int) -> bool:
        """Return whether this revision has `feature`, and its file for `chunk` has been downloaded."""
        return feature in self.features and self.get_chunk_path(feature, chunk).is_file()

    def read_member(self, feature: str, chunk: int, clip_id: str, alias: str | None = None) -> io.BytesIO | None:
        """Return a clip's file `alias` (by default its first) in a chunk's archive, or None if it is absent."""
        path = self.get_chunk_path(feature, chunk)
        with wrap_read_errors(path, "a complete download"), zipfile.ZipFile(path) as archive:
            name = self._get_member_name(feature, clip_id, alias)
            return io.BytesIO(archive.read(name)) if name in archive.namelist() else None

    def read_member_checksums(self, feature: str, chunk: int, clip_id: str) -> list[int]:
        """Return the CRC-32 of each of a clip's files, from the central directory of a chunk's archive."""
        if not self.has_chunk(feature, chunk):
            return []
        path = self.get_chunk_path(feature, chunk)
        with wrap_read_errors(path, "a complete download"), zipfile.ZipFile(path) as archive:
            return sorted(member.CRC for member in archive.infolist() if clip_id in member.filename)

    def read_table(self, feature: str, chunk: int, clip_id: str, alias: str | None = None) -> Any:
        """Return a clip's rows of a feature, or None if it has none or the chunk has not been downloaded."""
        if not self.has_chunk(feature, chunk):
            return None
        path = self.get_chunk_path(feature, chunk)
        if path.suffix == ".zip":
            member = self.read_member(feature, chunk, clip_id, alias)
            return member and _read_parquet(path, member)
        rows = _read_parquet(path)
        return rows.loc[clip_id] if clip_id in rows.index else None

    def _get_member_name(self, feature: str, clip_id: str, alias: str | None) -> str:
        templates = json.loads(self.features[feature]["clip_files_in_zip"])
        template = templates[alias] if alias else next(iter(templates.values()))
        return template.format(clip_id=clip_id)


def _read_parquet(path: Path, member: io.BytesIO | None = None) -> Any:
    with wrap_read_errors(path, "a complete download"):
        return import_extra("pandas", "pai").read_parquet(member or path)
