import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
BUILD_ENCODER = """
import timm, torch
import scene4d.f4d.model
from scene4d.f4d.backbone.encoder import Encoder

encoder = Encoder("vit_small_patch14_reg4_dinov2", {"embed_dim": 32, "depth": 2, "num_heads": 2}, tap_count=1)
print(timm.__version__, encoder.has_standard_blocks, *encoder(torch.zeros(1, 3, 28, 56, dtype=torch.uint8)).shape)
"""


def test_encoder_runs_on_the_oldest_declared_timm(tmp_path):
    """The encoder subclasses timm's layers, which have moved between its releases."""
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    version = re.search(r"\btimm>=([\d.]+)", " ".join(dependencies))[1]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", tmp_path]
    subprocess.run([*install, f"timm=={version}"], check=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}

    output = subprocess.check_output([sys.executable, "-c", BUILD_ENCODER], env=environment, text=True)

    assert output.split() == [version, "True", "1", "2", "4", "32"]
