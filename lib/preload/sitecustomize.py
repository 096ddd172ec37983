# SPDX-License-Identifier: MIT
"""`pinned run --torch` puts this on PYTHONPATH, to switch PyTorch over once it is imported.

Every Python of a job runs it, whatever its version and packages. So it imports next to nothing,
keeps to old syntax, and never lets a failure of ours end the program.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def _torch_switch() -> None:
    try:
        from pinned.torch import install

        install(loader=True, checkpoints=True)
    except Exception as error:
        advice = "; install the pinned package for it" if isinstance(error, ImportError) else ""
        if sys.stderr:
            message = ["pinned: warning: --torch has no effect in", sys.executable + advice + ":"]
            print(*message, error, file=sys.stderr)


class _WatchedLoader:
    """Stands in for a module's loader until the module runs, and tells the watcher afterwards."""

    def __init__(self, loader: "Any", watcher: "_ImportWatcher") -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._watcher.run(self._loader, module)


class _ImportWatcher:
    """Waits for `import torch` to end, or for an import that caused it and that we need too."""

    def __init__(self) -> None:
        self._running = 0
        self._done = False

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if self._done or name not in ("torch", "pinned.torch", "safetensors.torch"):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _WatchedLoader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def run(self, loader: "Any", module: "ModuleType") -> None:
        self._running += 1
        try:
            loader.exec_module(module)
        finally:
            self._running -= 1
        # The watcher stays on sys.meta_path, since another thread may be walking that list.
        if not self._running and not self._done:
            self._done = True
            _torch_switch()


def _hidden_sitecustomize_run() -> None:
    """Imports the sitecustomize that Python would have found without this one, if any."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


sys.meta_path.insert(0, _ImportWatcher())
_hidden_sitecustomize_run()
