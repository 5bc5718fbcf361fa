"""Read the flags that say whether a reply is trained on."""

from glmtune.core.errors import BadRecord
from glmtune.data.formats.records import Fields

_TRAINING = ("weight", "loss", "loss_weight", "loss_scale", "train", "training")
_MASKING = "masked"
_BY_SPAN = ("train_detail", "training_detail")
LOSS_FIELDS = (*_TRAINING, _MASKING, *_BY_SPAN)


def loss_flag(entry: Fields, place: str) -> bool | None:
    """Whether a message, or a part of one, asks to be trained on. None if it does not say."""
    for name in filter(entry.get, _BY_SPAN):
        raise BadRecord(f"{place} has {name!r}, but a reply is trained whole or not at all")
    said = set()
    for name in (*_TRAINING, _MASKING):
        if (value := entry.get(name)) in (None, ""):
            continue
        if (flag := as_flag(value)) is None:
            raise BadRecord(f"{place} has the {name} {str(value)[:30]}, not 0 or 1; a reply counts fully or not at all")
        said.add(flag != (name == _MASKING))
    if len(said) > 1:
        raise BadRecord(f"{place} has one flag that trains it, and another that does not")
    return said.pop() if said else None


def as_flag(value: object) -> bool | None:
    """Parse true, false, 1 or 0. Return None for anything else."""
    text = str(value).strip().lower()
    try:
        return {0.0: False, 1.0: True}.get(float(text))
    except ValueError:
        return {"false": False, "true": True}.get(text)
