"""NVIDIA GPUs, and AMD ones, which the ROCm builds of the frameworks also call ``cuda``."""
