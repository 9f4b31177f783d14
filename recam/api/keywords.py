"""A function's keywords, from the declaration of its options."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from recam.core.errors import UsageError
from recam.core.flags import Options, checked

Keywords = ParamSpec("Keywords")
Result = TypeVar("Result")


def takes(kind: Callable[Keywords, Options]) -> Callable[[Callable[[Options], Result]], Callable[Keywords, Result]]:
    """Callers give what the dataclass `kind` takes, and the function gets one, checked."""
    signature = inspect.signature(kind)
    declared = signature.parameters

    def decorate(function: Callable[[Options], Result]) -> Callable[Keywords, Result]:
        @wraps(function)
        def call(*arguments: Keywords.args, **keywords: Keywords.kwargs) -> Result:
            for name in keywords.keys() - declared.keys():
                raise UsageError(f"There is no option called '{name}'. Choose from {', '.join(sorted(declared))}.")
            values = checked(declared, signature.bind(*arguments, **keywords).arguments, str)
            return function(kind(**values))  # type: ignore[call-arg]

        bare = [one.replace(annotation=one.empty) for one in declared.values()]  # the types would drown the names
        call.__signature__ = inspect.Signature(bare)  # type: ignore[attr-defined]
        return call

    return decorate
