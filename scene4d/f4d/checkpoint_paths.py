"""What `checkpoint=` stands for: a file, a directory or a Hugging Face name. Does not import torch."""

import re
from pathlib import Path

from scene4d.utils.errors import UserError

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+(?<!\.ckpt)(?<!\.pt)(?<!\.pth)(?<!\.safetensors)")


def resolve_checkpoint_path(path: Path | str) -> Path:
    """Return the Lightning file or the `save_pretrained` directory that `path` stands for, downloading a name.

    `owner/name` is a Hugging Face name only if no local path `owner` exists, so a misspelt run is not looked up.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        return path if (path / CONFIG_FILE).is_file() else path / "checkpoints" / "last.ckpt"
    if not _HUB_NAME.fullmatch(path.as_posix()) or Path(path.parts[0]).exists():
        return path
    import huggingface_hub  # slow to import, and rarely needed

    try:
        return Path(huggingface_hub.snapshot_download(path.as_posix(), allow_patterns=[CONFIG_FILE, WEIGHTS_FILE]))
    except Exception as error:  # the client's errors for an unknown name and for no connection share no base class
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The checkpoint {path} does not exist, and no Hugging Face model of that name can be read ({reason})."
        ) from error
