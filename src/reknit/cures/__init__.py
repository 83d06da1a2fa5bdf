"""The cures: a file for each, holding its options, traits, conflicts, effect and wording. No I/O.

To add one, write a file here with a subclass of `Cure` under `@register`. Nothing else names it.
"""

from importlib import import_module
from pkgutil import iter_modules

from reknit.cures.base import Cure, CureRefused, Option, Params, RunLimits
from reknit.cures.registry import CURES, cure_named, cures_applied_by, register

__all__ = [
    "CURES",
    "Cure",
    "CureRefused",
    "Option",
    "Params",
    "RunLimits",
    "cure_named",
    "cures_applied_by",
    "register",
]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
