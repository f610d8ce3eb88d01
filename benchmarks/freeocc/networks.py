"""The default networks at their real sizes with random weights, for machines without access to a model hub."""

import torch

from scene4d.io.files import get_cache_directory


def write_letter_tokenizer(directory):
    """Write a tokenizer with one token per lower-case letter."""
    import tokenizers
    import transformers

    tokens = ["<pad>", "<end>", *"abcdefghijklmnopqrstuvwxyz -."]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(directory)


def _write_siglip(directory):
    import transformers

    transformers.SiglipModel(transformers.SiglipConfig(text_config={"vocab_size": 256_000})).save_pretrained(directory)
    write_letter_tokenizer(directory)


def _write_dino(directory):
    import timm

    timm.models.save_for_hf(timm.create_model("vit_small_patch14_reg4_dinov2"), directory, safe_serialization=True)


def _write_sam(directory):
    import transformers

    config = transformers.SamConfig(vision_config={"initializer_range": 0.02})  # the default underflows in float16
    transformers.SamModel(config).save_pretrained(directory)


_WRITERS = {
    "google/siglip2-base-patch16-224": _write_siglip,
    "timm/vit_small_patch14_reg4_dinov2.lvd142m": _write_dino,
    "facebook/sam-vit-base": _write_sam,
}


def substitute_random_networks(semantics_config):
    """Return the config with random weights for each network that is not downloaded, and whether there is any."""
    from huggingface_hub import try_to_load_from_cache

    substitutes = {}
    for key, name in semantics_config.items():
        if str(name) not in _WRITERS or isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
            continue
        directory = get_cache_directory() / "random-networks" / name
        if not directory.exists():
            torch.manual_seed(0)
            temporary_directory = directory.with_name(f"{directory.name}.part")
            _WRITERS[name](temporary_directory)
            temporary_directory.rename(directory)
        substitutes[key] = str(directory)
    return semantics_config | substitutes, bool(substitutes)
