"""For what transformers and PEFT have no hook for. Each wrapper leaves other models alone."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """The function, or method of any kind, becomes `wrapper`, which gets the stock one first."""
    found = inspect.getattr_static(owner, name)
    is_plain = inspect.isfunction(found)
    stock = found if is_plain else found.__func__

    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    setattr(owner, name, method if is_plain else type(found)(method))
