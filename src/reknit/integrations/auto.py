"""Patch each library when the application imports it, and report whatever is left unguarded."""

import os
import pkgutil
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache, partial
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import Final

from reknit.guard.active import active_guard
from reknit.guard.state import GuardState
from reknit.integrations.patching import Patch, PatchTarget

DISABLE_VARIABLE: Final = "REKNIT_DISABLE_PATCHES"

# Clients whose calls the guard does not see.
UNCOVERED: Final = (
    "google.generativeai",
    "mistralai",
    "cohere",
    "ollama",
    "vertexai",
    "xai_sdk",
    "together",
    "fireworks",
    "llama_cpp",
    "langchain_huggingface",
    "pydantic_ai.models.huggingface",
)

_problems: list[str] = []  # told again to each later guard
_imported: dict[PatchTarget, tuple[Patch, ModuleType]] = {}
_attempted: set[PatchTarget] = set()


@cache
def patches() -> dict[str, Patch]:
    """Every patch by name, from the `PATCHES` of each package beside this module."""
    packages = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)]) if found.ispkg]
    return {patch.name: patch for name in packages for patch in import_module(f"{__package__}.{name}").PATCHES}


def switched_off() -> list[str]:
    """The names of the patches that are off now."""
    return [patch.name for patch in patches().values() if not patch.enabled]


def disabled_patches(given: Iterable[str] | str) -> frozenset[str]:
    """The names of the patches that `init` or the environment switches off. Raises for an unknown name."""
    in_code = _known_names(given, "disable_patches")
    return in_code | _known_names(os.environ.get(DISABLE_VARIABLE, ""), DISABLE_VARIABLE)


def _known_names(given: Iterable[str] | str, where: str) -> frozenset[str]:
    if isinstance(given, str):
        given = given.replace(",", " ").split()
    if isinstance(given, dict) or not isinstance(given, Iterable):
        raise TypeError(f'{where} takes a list of names, such as ["langgraph"], not a {type(given).__name__}')
    names = frozenset(str(name).strip().lower().replace("_", "-") for name in given)
    for name in sorted(names - patches().keys()):
        near = get_close_matches(name, patches(), 1)
        hint = f"did you mean {near[0]!r}?" if near else f"there are {', '.join(patches())}"
        raise ValueError(f"{where}: there is no patch {name!r}; {hint}")
    return names


def install(guard: GuardState | None = None, *, disabled: frozenset[str] | None = None) -> None:
    """Patch every library but those `disabled`, and tell a guard, by default the active one, what is unguarded.

    Without `disabled`, the last choice stands. Patches stay for the life of the process, and do nothing while the guard
    is off.
    """
    guard = guard or active_guard()
    if disabled is None:
        disabled = disabled_patches(switched_off())
    for patch in patches().values():
        patch.enabled = patch.name not in disabled
    _watch_imports()
    for target, (patch, module) in _imported.copy().items():
        if not patch.enabled:
            guard.warn(_loss(patch))
        elif target not in _attempted:  # it was off when its library was imported
            _apply(patch, target, module)
    for problem in _problems:
        guard.warn(problem)


@cache
def _watch_imports() -> None:
    from wrapt import register_post_import_hook  # late: it keeps `import reknit` light

    for patch in patches().values():
        for target in patch.targets:
            register_post_import_hook(partial(_on_import, patch, target), target.module)
    for name in UNCOVERED:
        register_post_import_hook(_report_uncovered, name)


def _on_import(patch: Patch, target: PatchTarget, module: ModuleType) -> None:
    if target.beside is not None and target.beside not in sys.modules:
        return
    _imported[target] = patch, module
    if patch.enabled:
        _apply(patch, target, module)
    else:
        active_guard().warn(_loss(patch))


def _loss(patch: Patch) -> str:
    return f"the {patch.name} patch is off, so {patch.when_off}"


def _apply(patch: Patch, target: PatchTarget, module: ModuleType) -> None:
    _attempted.add(target)
    name = target.distribution or target.module
    try:
        import_module(f"{__package__}.{target.patcher}").patch(module)
    except Exception as error:
        _report(f"{name} {_version(name)} could not be hooked ({error!r}), so its calls are not guarded")
        return
    patch.applied.add(target)
    if target.distribution is None:
        return
    version = _version(name)
    if not any(f"{version}.".startswith(f"{tested}.") for tested in target.tested):
        tested = ", ".join(f"{tested}.x" for tested in target.tested)
        _report(f"{name} {version} is hooked, but only {tested} is tested: check that its calls appear")


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(version unknown)"


def _report_uncovered(module: ModuleType) -> None:
    _report(f"calls that {module.__name__} makes itself are not guarded, and count in no budget")


def _report(problem: str) -> None:
    _problems.append(problem)
    active_guard().warn(problem)
