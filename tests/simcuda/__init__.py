"""Simulated GPUs for the real CUDA builds of torch and CuPy. See README.md."""
