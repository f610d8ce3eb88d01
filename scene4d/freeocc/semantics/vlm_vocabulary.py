"""A scene's vocabulary from a vision-language model (VLM) that lists the objects in its images."""

import re
from collections import Counter
from collections.abc import Iterable

import PIL.Image
import torch

from scene4d.freeocc.semantics.language import MAX_NAMES, normalise_text
from scene4d.freeocc.semantics.pretrained import Image, resolve_model_name
from scene4d.utils.devices import Device, resolve_device
from scene4d.utils.errors import UserError

DEFAULT_PROMPT = "What objects are in this image? Answer only with a comma-separated list of nouns."
_STRUCTURE_NAMES = ("wall", "floor", "ceiling")  # always included, because a model omits them when asked for objects
_MAX_NEW_TOKENS = 64
_MAX_WORDS_PER_NAME = 3
_SEPARATOR = re.compile(r"[,;.\n]|\band\b")
_MARKUP = re.compile(r"\(.*?\)|</?think>|```\w*|^[^,\n]*:")  # parentheses, tags, code fences, and a leading "Objects:"
_LEADING_DETERMINERS = re.compile(r"^(?:(?:there (?:is|are)|an?|the|some|several|two|three|four|\d+)(?: |$))+")


class VlmTagger:
    """Tags images with a chat model that `transformers` loads as image-text-to-text, by id or directory."""

    def __init__(self, model: str, prompt: str = DEFAULT_PROMPT, device: Device = "auto") -> None:
        import transformers

        self.prompt = prompt
        self.device = resolve_device(device)
        source = resolve_model_name(model)
        dtype = "auto" if self.device.type == "cuda" else torch.float32
        transformers.logging.disable_progress_bar()
        try:
            model_class = transformers.AutoModelForImageTextToText
            self.model = (
                model_class.from_pretrained(source, dtype=dtype, trust_remote_code=False).to(self.device).eval()
            )
            self.processor = transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f"Cannot load the vision-language model '{model}': {reason} "
                "Name one on Hugging Face or a directory that holds one, or leave vlm= out."
            ) from error
        if not getattr(self.processor, "chat_template", None):
            raise UserError(f"vlm={model} has no chat template. Name an instruction-tuned model.")
        if hasattr(self.processor.image_processor, "do_image_splitting"):  # it would upsample a keyframe to 13 tiles
            self.processor.image_processor.do_image_splitting = False

    def build_vocabulary(self, images: Iterable[Image]) -> list[str]:
        """Return the names given for any image, most frequent first. A plural is merged with its singular."""
        counts = Counter(name for image in images for name in parse_names(self.generate_answer(image)))
        names = [name[:-1] if name.endswith("s") and name[:-1] in counts else name for name, _ in counts.most_common()]
        return list(dict.fromkeys([*_STRUCTURE_NAMES, *names]))[:MAX_NAMES]

    @torch.no_grad()
    def generate_answer(self, image: Image) -> str:
        """Return the model's answer to `prompt`, by greedy decoding."""
        content = [{"type": "image", "image": PIL.Image.fromarray(image)}, {"type": "text", "text": self.prompt}]
        inputs = self.processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(self.device, self.model.dtype)
        tokens = self.model.generate(**inputs, max_new_tokens=_MAX_NEW_TOKENS, do_sample=False)
        new_tokens = tokens[0, inputs["input_ids"].shape[1] :]
        answer = self.processor.decode(new_tokens, skip_special_tokens=True)
        if len(new_tokens) < _MAX_NEW_TOKENS:
            return answer
        return ",".join(_SEPARATOR.split(answer)[:-1])  # the last name is truncated


def parse_names(answer: str) -> list[str]:
    """Return the names in a list written with commas, bullets or numbers, or as JSON. Sentences are dropped."""
    text = _MARKUP.sub("\n", answer.rpartition("</think>")[2].lower())
    items = (normalise_text(re.sub(r"[^\w\s-]", " ", item.replace("'", ""))) for item in _SEPARATOR.split(text))
    names = (_LEADING_DETERMINERS.sub("", item) for item in items)
    return list(dict.fromkeys(name for name in names if len(name) > 1 and len(name.split()) <= _MAX_WORDS_PER_NAME))
