"""What differs in SwanLab 0.6.4, the last version that installs beside protobuf 7."""

from importlib import import_module
from typing import Any


def keeping_settings(swanlab: Any, settings: Any) -> list[Any]:
    """The callbacks that `init` needs to keep `settings`, which that version resets when it is offline."""
    if swanlab.__version__ != "0.6.4":
        return []
    base = import_module("swankit.callback").SwanKitCallback
    methods = {"on_init": lambda *_, **__: swanlab.merge_settings(settings), "__str__": lambda _: "glmtune"}
    return [type("KeepSettings", (base,), methods)()]


def crashed_state(swanlab: Any) -> Any:
    return swanlab.State.CRASHED if hasattr(swanlab, "State") else "crashed"
