"""Builds the C core of the collectives. It is optional: without it, shardwise says so once and uses gloo."""

import sys
from glob import glob

from setuptools import Extension, setup

core = Extension(
    "shardwise.comm._core",
    sources=sorted(glob("src/shardwise/comm/core/*.c")),
    depends=sorted(glob("src/shardwise/comm/core/*.h")),
    extra_compile_args=["-std=gnu11", "-O3", "-Wall", "-Wextra", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
    optional=True,
)

setup(ext_modules=[core] if sys.platform == "linux" else [])
