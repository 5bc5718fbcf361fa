"""The names of the tasks, and what each learns from."""

from typing import Literal

TaskName = Literal["sft", "pretrain", "infill", "dpo", "orpo", "simpo", "kto", "grpo", "distill"]

CORPUS_TASKS = ("pretrain", "infill")
"""They learn from documents. All the others learn from records with a prompt."""
PAIR_TASKS = ("dpo", "orpo", "simpo")
"""Their records have a chosen and a rejected reply."""
PREFERENCE_TASKS = (*PAIR_TASKS, "kto")
PROMPT_TASKS = ("sft", *PREFERENCE_TASKS, "grpo", "distill")
