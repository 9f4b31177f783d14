"""Make a function's keyword arguments from the declaration of its options."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from recam.core.errors import UsageError
from recam.core.flags import Options, checked

Keywords = ParamSpec("Keywords")
Result = TypeVar("Result")


def takes(kind: Callable[Keywords, Options]) -> Callable[[Callable[[Options], Result]], Callable[Keywords, Result]]:
    """Decorate a function of the dataclass `kind`, so that callers pass that dataclass's fields as arguments.

    The arguments are validated, and the function gets them as one instance of `kind`.
    """
    signature = inspect.signature(kind)
    declared = signature.parameters

    def decorate(function: Callable[[Options], Result]) -> Callable[Keywords, Result]:
        @wraps(function)
        def call(*arguments: Keywords.args, **keywords: Keywords.kwargs) -> Result:
            if unknown := [name for name in keywords if name not in declared]:
                choices = ", ".join(sorted(declared))
                raise UsageError(f"There is no option called '{unknown[0]}'. Choose from {choices}.")
            values = checked(declared, signature.bind(*arguments, **keywords).arguments, str)
            return function(kind(**values))  # type: ignore[call-arg]

        # The annotations are dropped, since in help() they would drown the names.
        bare = [parameter.replace(annotation=parameter.empty) for parameter in declared.values()]
        call.__signature__ = inspect.Signature(bare)  # type: ignore[attr-defined]
        return call

    return decorate
