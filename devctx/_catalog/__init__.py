"""Which devices and libraries there are, and what a name stands for."""
