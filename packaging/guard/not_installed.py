"""A part of Reknit that `reknit-guard` leaves out."""

raise ImportError(
    f"{__name__} is part of the whole package, and only reknit-guard is installed. "
    "In a clone of Reknit, run: pip uninstall reknit-guard && pip install .",
    name=__name__,
)
