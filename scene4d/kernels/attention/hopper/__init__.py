"""Attention for Hopper and a head dimension of 64, in Gluon: Triton's layer with explicit warps, layouts and barriers.

The kernels are warp-specialised, so that some warpgroups run matmuls (WGMMA) while others evaluate exponentials.

Before CUDA 13.3, ptxas can overwrite a WGMMA register operand that is still needed afterwards. So operands that a loop
reuses stay in shared memory, and the tests search the machine code for such hazards.
"""
