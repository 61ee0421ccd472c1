"""Package attributes that load on first use, so that serving never imports TVM."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import time
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

IMPORTED = time.time()  # a source file that is edited later may differ from the code that runs


def export(package: str, homes: Mapping[str, str]) -> None:
    """Give the package each name in `homes`, from the submodule that it maps to ("" for itself)."""
    if package.partition(".")[0] != "memhammer":
        return _step_aside(package)

    class Package(ModuleType):
        def __getattr__(self, name: str) -> Any:
            if name not in homes:
                raise AttributeError(f"module '{package}' has no attribute '{name}'")
            module = importlib.import_module(f"{package}.{homes[name] or name}")
            vars(self)[name] = getattr(module, name) if homes[name] else module
            return vars(self)[name]

        def __setattr__(self, name: str, value: Any) -> None:
            # Importing a submodule, such as `lower`, must not hide the function of that name.
            if not (homes.get(name) and isinstance(value, ModuleType)):
                super().__setattr__(name, value)

        def __dir__(self) -> list[str]:
            return sorted({*vars(self), *homes})

    sys.modules[package].__class__ = Package


def _step_aside(name: str) -> None:
    """From the repository's root, `import kernels` finds our folder. Transformers means its own."""
    root = Path(sys.modules[name].__path__[0]).resolve().parent
    others = (entry for entry in sys.path if Path(entry).resolve() != root)
    # A second checkout on the path would step aside for this one, without end.
    spec = PathFinder.find_spec(
        name, [entry for entry in others if not Path(entry, "memhammer", name).is_symlink()]
    )
    if spec and spec.loader:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
