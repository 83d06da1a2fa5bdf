"""The providers' wire formats, a file for each, and what calls cost. No I/O.

To add one, write a file here with a subclass of `WireFormat`, and `register` an instance. Nothing else names it.
"""

from importlib import import_module
from pkgutil import iter_modules

from reknit.formats.base import Body, WireFormat, WireRequest, WireResponse
from reknit.formats.registry import FORMATS, format_for, mentions_overflow, read_any_usage, register
from reknit.formats.usage import Usage

__all__ = [
    "FORMATS",
    "Body",
    "Usage",
    "WireFormat",
    "WireRequest",
    "WireResponse",
    "format_for",
    "mentions_overflow",
    "read_any_usage",
    "register",
]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
