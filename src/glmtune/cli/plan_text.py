"""Format the result of `glmtune plan` as text."""

from typing import Any

from glmtune.core.system.sizes import GIB, show_size

_ON_DISK = {"checkpoints": "checkpoints and the result", "weight_cache": "cached weights", "activations": "activations"}
_BESIDE_STEPS = {"reference": "the reference", "evaluation": "evaluation", "checkpoints": "checkpoints"}
_UNITS = (("days", 86400), ("h", 3600), ("min", 60), ("s", 1))


def plan_text(answer: dict[str, Any]) -> str:
    limit = f" of {show_size(answer['limit_bytes'])}" if answer["limit_bytes"] else ""
    verdict = {True: "It fits.", False: "It does not fit.", None: ""}[answer["fits"]]
    plan = answer["plan"]
    if answer["fits"] and plan["layout"]["offload"]:
        verdict = "It fits, with offloading, which is slow."
    if answer["fits"] and plan["streaming"]:
        verdict = "It fits, with streamed weights."
    elif answer["fits"] and plan.get("teacher", {}).get("streaming"):
        verdict = "It fits, with a streamed teacher."
    device = plan["device"]
    if answer["gpu"]:
        count = plan["layout"]["processes"]
        device = f"{count} x " * (count > 1) + answer["gpu"]["name"]
    lines = [
        f"{verdict} Peak {show_size(answer['peak_bytes'])}{limit}, on {device} in {plan['dtype']}.".strip(),
        *([answer["margin"]] if answer["fits"] else []),  # Otherwise the cause has it.
        f"Plan: {plan['summary']}.",
        "",
        *_table(answer["phases"]),
        "",
        f"Trainable weights {answer['trainable_parameters']:,}. "
        f"Host memory {show_size(answer['host_bytes'])}. {_disk(answer)}",
        _time(answer),
        answer["time_basis"],
    ]
    if len(answer["streaming"]) > 1:
        lines += ["", "`train` streams from host memory if the machine has room, and otherwise from files:"]
        lines += [f"  {way['summary']}" for way in answer["streaming"]]
    if answer["costs"]:
        lines += ["", "What this plan costs:", *(f"  {cost}" for cost in answer["costs"])]
    if answer["without_offload"]:
        lines += ["Each of these would fit without offloading, with this peak:", *_listed(answer["without_offload"])]
    if answer["cause"]:
        lines += ["", answer["cause"], "Each of these would fit, with this peak:", *_listed(answer["remedies"])]
    return "\n".join(lines + answer["notes"])


def _time(answer: dict[str, Any]) -> str:
    total, steps = answer["estimated_seconds"], answer["steps"]
    parts = [f"{steps:,} step{'s' * (steps > 1)} of {_duration(answer['estimated_step_seconds'])}"]
    parts += [
        f"{_duration(seconds)} for {use}"
        for name, use in _BESIDE_STEPS.items()
        if (seconds := answer["time_parts"][name]) >= total / 100
    ]
    condition = ", if it fitted" * (answer["fits"] is False)
    return f"Time about {_duration(total)}{condition}: {', '.join(parts)}. Loading is not counted."


def _duration(seconds: float) -> str:
    unit, size = next((each for each in _UNITS if seconds >= 2 * each[1]), _UNITS[-1])
    return f"{seconds / size:,.0f} {unit}" if seconds >= 10 * size else f"{seconds / size:.2g} {unit}"


def _disk(answer: dict[str, Any]) -> str:
    parts = [f"{show_size(size)} of {_ON_DISK[name]}" for name, size in answer["disk"].items() if size]
    listed = f" ({', '.join(parts)})" if len(parts) > 1 else ""
    own = f"beside the model's own files of about {show_size(answer['model_bytes'])}"
    return f"Disk {show_size(answer['disk_bytes'])}{listed}, {own}."


def _listed(remedies: list[dict[str, Any]]) -> list[str]:
    return [f"  {remedy['flags']}: {show_size(remedy['peak_bytes'])}" for remedy in remedies]


def _table(phases: dict[str, dict[str, int]]) -> list[str]:
    columns = list(phases["train"])
    heading = "GiB".ljust(8) + "".join(name.removesuffix("_bytes").rjust(12) for name in columns)
    rows = (
        name.ljust(8) + "".join(f"{parts[column] / GIB:12.2f}" for column in columns) for name, parts in phases.items()
    )
    return [heading, *rows]
