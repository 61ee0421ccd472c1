"""Name the packages without following links, which pip loses when it unpacks a zip archive."""

from setuptools import find_packages, setup

LINKED = ("benchmarks", "kernels", "schedules")  # at the top, and installed under memhammer
linked = [f"memhammer.{name}" for name in find_packages() if name.split(".")[0] in LINKED]

setup(
    packages=sorted({*find_packages(include=["memhammer*"]), *linked}),
    package_dir={f"memhammer.{name}": name for name in LINKED},
)
