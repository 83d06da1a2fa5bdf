"""Where a model call goes."""

from typing import NamedTuple

from reknit.formats import WireFormat


class Endpoint(NamedTuple):
    """A provider's API. Its name and base address choose the price list."""

    format: WireFormat
    provider: str
    url: str
    prefix: str = ""  # what the driver writes before the provider's own name for a model, as in "azure/gpt-4o"
