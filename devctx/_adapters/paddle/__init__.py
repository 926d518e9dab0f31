"""PaddlePaddle."""

from __future__ import annotations

from ..._base.library import Build, installed_version

_DISTRIBUTIONS = {"-gpu": {"cuda"}, "-dcu": {"cuda"}, "-xpu": {"xpu"}, "": set()}


def build() -> Build | None:
    for suffix, kinds in _DISTRIBUTIONS.items():
        if version := installed_version("paddlepaddle" + suffix):
            return Build(version, dict.fromkeys({"cpu", *kinds}))
    return None
