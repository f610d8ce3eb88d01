"""Foundation4D and FreeOcc on Hydra, PyTorch Lightning and Triton."""

import os

# By default, idle OpenMP threads busy-wait, which takes cores from decoding, tracking and other ranks.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
