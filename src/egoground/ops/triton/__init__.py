"""Triton kernels, imported only where `devices.uses_triton` is true.

Voxel and point counts change at every step, so no kernel is specialized or autotuned on them.
"""
