"""Loading of pretrained networks, and the image preprocessing that each was trained with."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from scene4d.utils.errors import UserError

Image = UInt8[np.ndarray, "height width 3"]  # RGB


@contextmanager
def wrap_load_errors(name: str) -> Iterator[None]:
    """Convert a failure to find or read the model `name` into a `UserError`."""
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load the model '{name}': {reason} "
            "Name a model on Hugging Face or a directory that holds one, or map with semantics=none."
        ) from error


def get_inference_dtype(device: torch.device) -> torch.dtype:
    return torch.float16 if device.type == "cuda" else torch.float32


def resolve_model_name(name: str) -> str:
    """Return the absolute path if `name` is a directory, and else `name`, which is then a Hugging Face model id."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else name


def get_cached_revision(name: str) -> str | None:
    """Return the commit of the Hugging Face model `name` that was last downloaded, or None if there is none."""
    from huggingface_hub import try_to_load_from_cache

    with wrap_load_errors(name):
        config_path = try_to_load_from_cache(name, "config.json")
    return Path(config_path).parent.name if isinstance(config_path, str) else None


def load_pretrained(name: str, class_names: dict[str, str], device: torch.device) -> Any:
    """Load a frozen `transformers` model. `class_names` maps each accepted `model_type` to the class to load."""
    import transformers

    source = resolve_model_name(name)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # loading one tower would list every weight of the other as unused
    transformers.logging.disable_progress_bar()
    try:
        with wrap_load_errors(name):
            model_type = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False).model_type
            if model_type not in class_names:
                raise UserError(f"'{name}' is a {model_type} model, expected {' or '.join(class_names)}.")
            model, report = getattr(transformers, class_names[model_type]).from_pretrained(
                source, dtype=get_inference_dtype(device), output_loading_info=True
            )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if missing_keys := sorted(report["missing_keys"]):  # transformers would leave them randomly initialised
        raise UserError(f"The model '{name}' lacks {len(missing_keys)} weights, such as {missing_keys[0]}.")
    return model.to(device).eval().requires_grad_(False)


class ImagePreprocessor:
    """Resizes on the CPU and normalises on the device. The second step alone can be captured in a CUDA graph."""

    def __init__(self, mean: Sequence[float], std: Sequence[float], device: torch.device) -> None:
        """`mean` and `std` are per RGB channel, for values in [0, 1]."""
        self.mean = torch.tensor(mean, device=device)
        self.std = torch.tensor(std, device=device)

    @classmethod
    def from_pretrained(cls, name: str, model_type: str, device: torch.device) -> Self:
        """Use the statistics of the model's image processor, or without one the defaults for `model_type`."""
        import transformers

        try:
            settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(resolve_model_name(name))
        except OSError:
            settings = {}
        default_mean, default_std = _get_default_statistics(model_type)
        if not settings.get("do_normalize", True):
            return cls([0.0], [1.0], device)
        return cls(settings.get("image_mean") or default_mean, settings.get("image_std") or default_std, device)

    def resize(self, image: Image, height: int, width: int) -> UInt8[Tensor, "height width 3"]:
        """Return the resized image on the device."""
        interpolation = cv2.INTER_AREA if height < image.shape[0] else cv2.INTER_LINEAR
        return torch.from_numpy(cv2.resize(image, (width, height), interpolation=interpolation)).to(self.mean.device)

    def normalise(self, image: UInt8[Tensor, "height width 3"]) -> Float[Tensor, "1 3 height width"]:
        return ((image / 255 - self.mean) / self.std).permute(2, 0, 1)[None].to(get_inference_dtype(image.device))


def _get_default_statistics(model_type: str) -> tuple[Sequence[float], Sequence[float]]:
    from transformers.utils import constants

    return {
        "clip": (constants.OPENAI_CLIP_MEAN, constants.OPENAI_CLIP_STD),
        "sam": (constants.IMAGENET_DEFAULT_MEAN, constants.IMAGENET_DEFAULT_STD),
        "siglip": (constants.IMAGENET_STANDARD_MEAN, constants.IMAGENET_STANDARD_STD),
    }[model_type]
