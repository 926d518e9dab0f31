"""Devices, and the blocks that put a thread on one."""
