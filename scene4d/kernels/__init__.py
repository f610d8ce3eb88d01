"""Each kernel is one public function, with a Triton implementation for CUDA and a PyTorch reference implementation."""

from scene4d.kernels.assignment.api import solve_assignment
from scene4d.kernels.attention.api import packed_attention, rope_attention
from scene4d.kernels.fp8.api import fp8_linear
from scene4d.kernels.render.api import Rendering, render_gaussians
from scene4d.kernels.render.fit import fit_gaussians
from scene4d.kernels.render.fit_settings import Fitting
from scene4d.kernels.resize.api import resize_features
from scene4d.kernels.sampling.api import sample_cameras
from scene4d.kernels.voxels.api import Voxels, gaussians_to_voxels

__all__ = [
    "Fitting",
    "Rendering",
    "Voxels",
    "fit_gaussians",
    "fp8_linear",
    "gaussians_to_voxels",
    "packed_attention",
    "render_gaussians",
    "resize_features",
    "rope_attention",
    "sample_cameras",
    "solve_assignment",
]
