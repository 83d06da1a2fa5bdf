"""The build hook that takes the guard's half of the one source tree."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

GUARD_PACKAGES: Final = ("common", "cures", "formats", "guard", "integrations", "protocol")


class GuardFiles(BuildHookInterface):  # type: ignore[type-arg]
    """Adds the guard's packages to a build, and in place of each other package a module that says what to install."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """List the files. A source archive carries the whole tree, so that a wheel can be built from it."""
        here = Path(self.root)
        root = here if (here / "PKG-INFO").exists() else here.parents[1]
        files = build_data["force_include"]
        if self.target_name == "sdist":
            files[str(root / "src")] = "src"
            files[str(root / "LICENSE")] = "LICENSE"
            return
        build_data["extra_metadata"][str(root / "LICENSE")] = "LICENSE"
        self._copies = TemporaryDirectory()  # a source file can be listed only once
        for path in (root / "src/reknit").iterdir():
            if path.is_file() or path.name in GUARD_PACKAGES:
                files[str(path)] = f"reknit/{path.name}"
            elif (path / "__init__.py").exists():
                # A package comes before a module of its name, so this hides nothing if `reknit` is installed too.
                copy = shutil.copy(here / "not_installed.py", Path(self._copies.name, path.name))
                files[str(copy)] = f"reknit/{path.name}.py"
