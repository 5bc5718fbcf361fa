"""Find out within seconds whether a hub answers. Its client would retry for minutes, or wait for ever."""

import logging
import os
import re
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

from glmtune.core.errors import InputError, first_line
from glmtune.core.hub_names import HubName

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 6.0
_REMEMBERED_SECONDS = 60
"""A job fetches several things in a row, and should wait for the hub only once."""
_GATEWAY_ERRORS = (502, 503, 504)


class Outage(NamedTuple):
    """A hub that does not answer."""

    hub: HubName
    endpoint: str
    cause: str

    def error(self, what: str) -> InputError:
        """The refusal of `what`, which is not in the cache."""
        _outages.clear()  # The next attempt may follow a remedy.
        if self.hub == "huggingface":
            title, others = "Hugging Face", "Use ModelScope with --hub modelscope, set HF_ENDPOINT to a mirror"
        else:
            title = "ModelScope"
            others = "Set MODELSCOPE_ENDPOINT, use --hub huggingface (with HF_ENDPOINT for a mirror)"
        return InputError(
            f"{what} is not on this machine, and {title} cannot be reached at {self.endpoint}: {self.cause}.",
            f"{others}, or download it elsewhere and give its local folder.",
        )


_outages: dict[str, tuple[float, Outage]] = {}


def huggingface_outage() -> Outage | None:
    from huggingface_hub import constants, get_session

    return find_outage("huggingface", constants.ENDPOINT, get_session().head)


def find_outage(hub: HubName, endpoint: str, head: Callable[..., Any]) -> Outage | None:
    """Send one request with `head`, which should use the same proxies as the hub's client. None if it is answered."""
    from huggingface_hub import constants

    shown = re.sub(r"//[^/]*@", "//", endpoint)  # It may hold a password.
    if constants.HF_HUB_OFFLINE:
        return Outage(hub, shown, "HF_HUB_OFFLINE is set")
    expiry, known = _outages.get(endpoint, (0.0, None))
    if time.monotonic() < expiry:
        return known
    if not (cause := _failure(endpoint, head)):
        return None
    log.info("%s cannot be reached, so only what is cached can be used.", shown)
    _outages[endpoint] = time.monotonic() + _REMEMBERED_SECONDS, (outage := Outage(hub, shown, cause))
    return outage


def _failure(endpoint: str, head: Callable[..., Any]) -> str:
    seconds, causes = _timeout(), SimpleQueue[str]()

    def ask() -> None:
        try:
            status = head(endpoint, timeout=seconds + 1).status_code
            causes.put(f"it answers with status {status}" if status in _GATEWAY_ERRORS else "")
        except Exception as error:  # Each HTTP library has its own.
            causes.put(_innermost(error))

    # A library's timeout counts for each address in turn, and not for looking the name up.
    Thread(target=ask, daemon=True).start()
    try:
        return causes.get(timeout=seconds)
    except Empty:
        return f"no answer in {seconds:g} seconds (GLMTUNE_HUB_TIMEOUT)"


def _timeout() -> float:
    given = os.environ.get("GLMTUNE_HUB_TIMEOUT") or str(_TIMEOUT_SECONDS)
    if not re.fullmatch(r"[0-9]{1,5}(\.[0-9]+)?", given) or not float(given):
        raise InputError(f"GLMTUNE_HUB_TIMEOUT is {given[:40]!r}.", "Set it to a number of seconds, such as 30.")
    return float(given)


def _innermost(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return first_line(error).rstrip(".")
