"""Carry rank 0's notices to the launcher, where the user's callbacks live, and their verdicts back."""

import time
from collections.abc import Callable

from glmtune.launch.heartbeat_store import HeartbeatStore
from glmtune.training.user_callbacks import Listener, Notice, Verdict

_POLL_SECONDS = 0.002


class CallbackRelay:
    """One end of the exchange. Rank 0 calls `ask`, and the launcher `answer`."""

    def __init__(self, store: HeartbeatStore) -> None:
        self._store, self._count = store, 0

    def ask(self, notice: Notice, waiting: Callable[[], None]) -> Verdict:
        self._count += 1
        self._store.post("notice", [self._count, notice])
        while not (answer := self._store.read("verdict")) or answer[0] != self._count:
            waiting()  # A slow callback is not a stalled rank.
            time.sleep(_POLL_SECONDS)
        return Verdict(answer[1])

    def answer(self, listener: Listener, seconds: float) -> None:
        """Pass on the notices that come within `seconds`."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if (asked := self._store.read("notice")) and asked[0] != self._count:
                self._count = asked[0]
                self._store.post("verdict", [self._count, listener(Notice(*asked[1]), lambda: None)])
            time.sleep(_POLL_SECONDS)
