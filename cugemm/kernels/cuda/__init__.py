"""CUDA kernels and their launch."""
