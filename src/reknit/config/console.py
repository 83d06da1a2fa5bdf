"""The `console` section of reknit.yaml."""

from typing import Annotated

from pydantic import AfterValidator

from reknit.config.section import Section


def _bare_name(host: str) -> str:
    if not host.strip() or ":" in host or "/" in host or "*" in host:
        raise ValueError("give a host's whole name alone, with no scheme or port, such as reknit.example.com")
    return host.strip().lower()


class Console(Section):
    """The `console` section."""

    enabled: bool = True
    hosts: tuple[Annotated[str, AfterValidator(_bare_name)], ...] = ()  # besides localhost and IP addresses
