"""Nested containers of arrays: one walker, for `to`, `device_of` and bridges."""
