"""Compares devctx with the native guards, for every public name of torch and CuPy."""
