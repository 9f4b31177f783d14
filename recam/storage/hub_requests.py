"""Send requests to the model hub, retry them while it is busy, and explain its refusals."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub import constants

from recam.core.errors import RecamError, UsageError, first_line

Result = TypeVar("Result")

_PAUSE_SECONDS = 5

log = logging.getLogger(__name__)


def ask_hub(name: str, request: Callable[[], Result], patience: float = 0) -> Result:
    """Call `request` for the model `name`, and retry for `patience` seconds while the hub is busy or unreachable.

    Without patience, an unreachable hub counts as the user's mistake, such as a folder's misspelt name.
    """
    deadline = time.monotonic() + patience
    while True:
        try:
            return request()
        except Exception as error:  # the hub's client and its transports share no base class
            cause, status = first_line(error.__cause__ or error), _status(error)
            is_busy = status is not None and (status == 429 or status >= 500)
            is_away = status is None and patience > 0 and not constants.HF_HUB_OFFLINE
            if not (is_busy or is_away):
                raise UsageError(
                    f"{name} is no folder, and the model hub did not give it: {cause}.\n"
                    "Check the name and HF_TOKEN, or choose another hub name, folder or s3:// URI "
                    "with --model or --summarizer."
                ) from error
            if time.monotonic() >= deadline:
                raise RecamError(
                    f"The model hub did not give {name}: {cause}.\nRun the command again later."
                ) from error
        log.warning("The model hub does not answer for %s. Trying again.", name)
        time.sleep(_PAUSE_SECONDS)


def _status(error: BaseException | None) -> int | None:
    """Return the HTTP status that lies behind an error, if the hub has answered at all."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)
