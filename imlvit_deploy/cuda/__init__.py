"""The CUDA driver, callers' GPU arrays, and launching kernels."""
