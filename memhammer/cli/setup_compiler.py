"""Give the compiler packages of its own, where TVM cannot share the environment.

That is so beside vLLM. No installed package is changed. From then on, a child process builds each
kernel that no bundle or cache holds. MEMHAMMER_COMPILER may name the folder.
"""

from __future__ import annotations

import argparse

from memhammer import _toolchain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> int:
    from memhammer.deploy.compiler_setup import set_up_compiler

    folder = _toolchain.compiler_folder()
    print(f"Installing the compiler into {folder}", flush=True)
    print(f"TVM {set_up_compiler(folder)} works there")
    print(f"AMD linker: {_toolchain.describe_linker()}")
    return 0
