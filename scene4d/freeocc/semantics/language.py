"""Text embeddings: from a pretrained text encoder (open vocabulary), or from a fixed table (closed set)."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
import torch.nn.functional as F
from jaxtyping import Float32
from torch import Tensor

from scene4d.freeocc.semantics.encoders import PatchEncoder, TextEncoder
from scene4d.freeocc.semantics.pretrained import get_cached_revision, resolve_model_name
from scene4d.io.class_list import read_class_names
from scene4d.io.files import atomic_write, get_cache_directory
from scene4d.utils.devices import Device, resolve_device
from scene4d.utils.errors import UserError, make_unknown_choice_error

logger = logging.getLogger(__name__)

SOFTMAX_TEMPERATURE = 0.01  # of the softmax over cosine similarities, as in CLIP and SigLIP
MAX_NAMES = 1000
_MIN_SAME_MODEL_COSINE = 0.97  # between two encodings of a text; int8 and float16 give over 0.99
_VOCABULARY_PATH = Path(__file__).with_name("vocabulary.txt")


@dataclass(frozen=True)
class PromptConfig:
    """How text is encoded. A map stores it, so that later queries are encoded like its vocabulary."""

    model: str  # a CLIP or SigLIP model: its Hugging Face id, or a directory
    templates: tuple[str, ...]  # `{}` stands for the text
    # The multiple of the empty text's embedding to subtract. Without it, generic words win on textureless surfaces.
    empty_text_weight: float = 0.5

    def to_metadata(self) -> dict[str, Any]:
        """Return the JSON object that a map file stores. Its keys are part of the file format."""
        return {"model": self.model, "templates": list(self.templates), "generic_share": self.empty_text_weight}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        """Invert `to_metadata`."""
        return cls(metadata["model"], tuple(metadata["templates"]), metadata["generic_share"])


class Language:
    """Embeds text in the space of a map's embeddings.

    Args:
        names: The vocabulary: the default labels, and the negative prompts that a query has to beat.
        embeddings: Unit embeddings of `names`, or None to encode them on first use.
        prompt_config: How to encode any other text. With None, the vocabulary is a closed set.
        device: Where the text encoder runs.
    """

    def __init__(
        self,
        names: Sequence[str],
        embeddings: Float32[Tensor, "names channels"] | None,
        prompt_config: PromptConfig | None = None,
        device: Device = "auto",
    ) -> None:
        self.names = tuple(names)
        self.prompt_config = prompt_config
        self.device = device
        self._given_embeddings = embeddings
        self._embeddings_by_text: dict[str, Tensor] = {}
        self._encoder: TextEncoder | None = None
        if embeddings is not None:
            self._register_embeddings(self.names, embeddings)

    @classmethod
    def closed(cls, names: Sequence[str]) -> Self:
        """Create a closed set with one-hot embeddings."""
        return cls(validate_names(names), torch.eye(len(names)))

    @classmethod
    def open(cls, model: str, templates: Sequence[str], device: Device = "auto") -> Self:
        """Create an open vocabulary, whose default labels are the built-in word list."""
        if isinstance(templates, str) or not templates or not all("{}" in str(template) for template in templates):
            raise UserError(f"semantics.templates must be a list of texts that each contain {{}}, got {templates!r}.")
        prompt_config = PromptConfig(resolve_model_name(model), tuple(templates))
        return cls(read_class_names(_VOCABULARY_PATH), None, prompt_config, device)

    @cached_property
    def embeddings(self) -> Float32[Tensor, "names channels"]:
        """The unit embeddings of `names`."""
        return self.embed_cached(self.names) if self._given_embeddings is None else self._given_embeddings

    @cached_property
    def image_encoder(self) -> PatchEncoder:
        """The image tower of an open vocabulary's model, which is loaded on first use."""
        assert self.prompt_config is not None
        return PatchEncoder(self.prompt_config.model, resolve_device(self.device))

    def embed_cached(self, texts: Sequence[str]) -> Float32[Tensor, "texts channels"]:
        """Return `embed(texts)` for a fixed list, from a cache on disk. Encoding takes a CPU 0.1 s a text."""
        is_in_memory = all(normalise_text(text) in self._embeddings_by_text for text in texts)
        if is_in_memory or (cache_path := self._get_cache_path(texts)) is None:
            return self.embed(texts)
        with suppress(OSError, KeyError, ValueError, safetensors.SafetensorError):  # missing or damaged: encode again
            embeddings = safetensors.torch.load(cache_path.read_bytes())["embeddings"]
            self._register_embeddings(texts, embeddings)
            return embeddings
        logger.info("Encoding %d built-in words. This is done once for each model.", len(texts))
        embeddings = self.embed(texts)
        cache_path = self._get_cache_path(texts) or cache_path  # the model may have been downloaded just now
        with suppress(OSError), atomic_write(cache_path) as temporary_path:
            temporary_path.write_bytes(safetensors.torch.save({"embeddings": embeddings}))
        return embeddings

    def embed(self, texts: Sequence[str]) -> Float32[Tensor, "texts channels"]:
        """Return unit embeddings on the CPU. A closed set raises `UserError` for a text that is not in `names`."""
        keys = [normalise_text(text) for text in validate_names(texts)]
        if missing_keys := [key for key in dict.fromkeys(keys) if key not in self._embeddings_by_text]:
            if self.prompt_config is None:
                raise make_unknown_choice_error("class", missing_keys[0], self.names)
            embeddings = self._encode_texts(missing_keys, self.prompt_config)
            self._embeddings_by_text.update(zip(missing_keys, embeddings, strict=True))
        return torch.stack([self._embeddings_by_text[key] for key in keys])

    def is_compatible_with(self, other: "Language") -> bool:
        """Return whether the two have the same embedding space, so that they can share a map."""
        if self.prompt_config is not None or other.prompt_config is not None:
            if self.prompt_config != other.prompt_config:
                return False
            # The same name may by now stand for other weights.
            return self.names[0] != other.names[0] or _is_same_embedding(self.embeddings[0], other.embeddings[0])
        if self.names != other.names or self.embeddings.shape != other.embeddings.shape:
            return False
        return torch.allclose(self.embeddings, other.embeddings, atol=1e-3)

    def _register_embeddings(self, texts: Sequence[str], embeddings: Tensor) -> None:
        self._embeddings_by_text = (
            dict(zip(map(normalise_text, texts), embeddings, strict=True)) | self._embeddings_by_text
        )

    def _get_cache_path(self, texts: Sequence[str]) -> Path | None:
        """A model in a directory has no cache, because its weights may change."""
        config = self.prompt_config
        if config is None or Path(config.model).is_dir():
            return None
        key = json.dumps([config.to_metadata(), get_cached_revision(config.model), list(texts)])
        return get_cache_directory() / f"vocabulary-{hashlib.sha256(key.encode()).hexdigest()[:16]}"

    def _encode_texts(self, texts: list[str], prompt_config: PromptConfig) -> Tensor:
        if self._encoder is None:
            encoder = TextEncoder(prompt_config.model, self.device)
            self._empty_text_embedding = encoder([""])
            if self._given_embeddings is not None:
                first_embedding = self._encode_prompts(encoder, [normalise_text(self.names[0])], prompt_config)
                if not _is_same_embedding(first_embedding[0], self._given_embeddings[0]):
                    raise UserError(
                        f"The model '{prompt_config.model}' has changed since this map was made: it encodes "
                        f"'{self.names[0]}' differently. Restore the earlier weights, or map again."
                    )
            self._encoder = encoder
        return self._encode_prompts(self._encoder, texts, prompt_config)

    def _encode_prompts(self, encoder: TextEncoder, texts: list[str], prompt_config: PromptConfig) -> Tensor:
        prompts = [template.replace("{}", text) for text in texts for template in prompt_config.templates]
        ensemble = F.normalize(encoder(prompts).unflatten(0, (len(texts), -1)).sum(1), dim=1)
        return F.normalize(ensemble - prompt_config.empty_text_weight * self._empty_text_embedding, dim=1)


def _is_same_embedding(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(first @ second > _MIN_SAME_MODEL_COSINE)


def normalise_text(text: str) -> str:
    """Return `text` in lower case with single spaces between words: `TV-screen` becomes `tv screen`."""
    return " ".join(text.lower().replace("-", " ").replace("_", " ").split())


def validate_names(names: Sequence[str]) -> Sequence[str]:
    """Return `names`, or raise `UserError` if they are not 1 to `MAX_NAMES` non-blank strings."""
    if isinstance(names, str) or not 0 < len(names) <= MAX_NAMES:
        actual = repr(names) if isinstance(names, str) else f"{len(names)} names"
        raise UserError(f"Class names must be a list of 1 to {MAX_NAMES} texts, such as [chair,table], got {actual}.")
    for name in names:
        if not isinstance(name, str) or not normalise_text(name):
            raise UserError(f"A class name or query must be a text that is not blank, got {name!r}.")
    return names
