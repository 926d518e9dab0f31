"""devctx beside the native calls. Run with ``python -m benchmarks``."""
