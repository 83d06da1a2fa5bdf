"""Wrap a method in a class and in every subclass that overrides it, including those defined later."""

from collections.abc import Callable
from typing import Any, TypeAlias

Method: TypeAlias = Callable[..., Any]


def wrap_overrides(base: Any, **wrappers: Callable[[Method], Method]) -> None:
    """Give each named method of `base`, and each override of it, to its wrapper. An abstract method is left alone."""
    for name in wrappers:
        getattr(base, name)  # raises before anything has changed
    own_hook = vars(base).get("__init_subclass__")

    def on_subclass(kind: Any, /, **options: Any) -> None:
        hook = super(base, kind).__init_subclass__ if own_hook is None else own_hook.__get__(None, kind)
        hook(**options)
        _wrap_tree(kind, wrappers)

    base.__init_subclass__ = classmethod(on_subclass)
    _wrap_tree(base, wrappers)


def _wrap_tree(kind: Any, wrappers: dict[str, Callable[[Method], Method]]) -> None:
    for name, wrap in wrappers.items():
        method = getattr(kind, name)
        # `functools.wraps` copies the mark to other wrappers, so it names the one that it belongs to.
        is_wrapped = getattr(method, "_reknit_wrapper", None) is method
        if callable(method) and not is_wrapped and not getattr(method, "__isabstractmethod__", False):
            wrapper = wrap(method)
            vars(wrapper)["_reknit_wrapper"] = wrapper
            setattr(kind, name, wrapper)
    for child in kind.__subclasses__():
        _wrap_tree(child, wrappers)
