"""Make this rank fail in the middle of step 3."""

import os
import signal
import time

import torch

from glmtune.distributed.replicated import DdpPlacement
from glmtune.engines.native import NativeEngine


def _run_out_of_memory(engine):
    if engine._model.plan.loss_chunk_tokens == 16:
        torch.empty(2**60, dtype=torch.uint8)


FAULTS = {
    "kill": lambda _: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda _: os.kill(os.getpid(), signal.SIGSTOP),
    "raise": lambda _: 1 / 0,
    "hang": lambda _: time.sleep(600),
    "memory": _run_out_of_memory,
    "terminate": lambda _: os.kill(os.getpid(), signal.SIGTERM),
    "kill-launcher": lambda _: (os.kill(os.getppid(), signal.SIGKILL), time.sleep(600)),
}


def inject(fault):
    add_gradients, put = NativeEngine._add_gradients, DdpPlacement.put

    def faulty(engine, *arguments):
        if engine._world.step == 3:
            FAULTS[fault](engine)
        return add_gradients(engine, *arguments)

    def slow(*arguments):
        time.sleep(0.1)
        put(*arguments)

    NativeEngine._add_gradients = faulty
    if fault == "hang":  # Loading then takes longer than the timeout, and must not be taken for a stall.
        DdpPlacement.put = slow
