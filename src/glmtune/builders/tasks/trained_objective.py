"""Let `eval` score a result of preference training as it was trained, without being told how."""

import logging

from glmtune.builders.data.settings import read_settings
from glmtune.builders.setup import Setup
from glmtune.core.config.options import EvalOptions, flag
from glmtune.core.errors import InputError
from glmtune.data.formats.paired_files import SCORING_SPLITS
from glmtune.data.sources import find_source
from glmtune.data.store.building import check_records

log = logging.getLogger(__name__)

_RECORDS_TRIED = 16


def with_trained_objective(options: EvalOptions, setup: Setup) -> EvalOptions:
    """Fill in the result's task if the data is of that kind, and under that task the constants of its loss."""
    manifest = setup.adapter.manifest if setup.adapter else setup.family.folder.manifest
    if not (manifest and (objective := manifest.objective)):
        return options
    trained = objective.model_dump(exclude=options.model_fields_set, exclude_none=True)
    changed = options.model_copy(update=trained)
    if changed.task != objective.task or ("task" in trained and not _suits_its_task(changed, setup)):
        return options
    if trained:
        log.info("As in training: %s.", " ".join(f"{flag(name)} {value}" for name, value in trained.items()))
    return changed


def _suits_its_task(options: EvalOptions, setup: Setup) -> bool:
    if options.response_column and options.task != "kto":  # One reply of each pair is to be scored.
        return False
    first = options.model_copy(update={"max_samples": _RECORDS_TRIED, "skip_bad_records": True})
    try:
        source = find_source(options.data[0], SCORING_SPLITS, setup.family.folder.hub)
        return check_records([source], read_settings(first, setup.columns)) > 0
    except InputError:
        return False
