"""The native library. Everything else is in setup.cfg."""

from pathlib import Path

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "platoon_like.center.native._host",
            sources=["platoon_like/center/native/host.cpp"],
            depends=sorted(map(str, Path("platoon_like/center/native").glob("*.h"))),
            extra_compile_args=[
                "-std=c++17",
                "-O3",
                "-pthread",
                "-g0",  # this and the next shorten the build
                "--param=vect-epilogues-nomask=0",
                "-ffp-contract=off",  # the same bits on every CPU, and on the GPU
                "-fno-trapping-math",  # lets loops that select between floats vectorise
                "-fno-math-errno",  # and loops that take square roots
            ],
            extra_link_args=["-pthread"],
        )
    ]
)
