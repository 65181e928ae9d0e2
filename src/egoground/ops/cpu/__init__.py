"""numba kernels for x86 CPUs."""
