"""The CPU back end. Vector kernels are generated with llvmlite; data-dependent scalar loops are Numba."""
