"""Check that KTO's desirable and undesirable replies weigh about the same."""

import logging

from glmtune.core.config.options import TrainOptions

log = logging.getLogger(__name__)

_MAX_IMBALANCE = 2.0


def check_balance(desirable_share: float, options: TrainOptions) -> None:
    """Warn if one label is missing, or if it outweighs the other more than twice."""
    if desirable_share in (0, 1):
        log.warning(
            "Every reply of the training data is %s, so KTO has nothing to contrast them with. %s",
            "desirable" if desirable_share else "undesirable",
            "Check the labels, or use --task sft."
            if desirable_share
            else "Check the labels, or add desirable replies.",
        )
        return
    odds = desirable_share / (1 - desirable_share)
    imbalance = odds * options.desirable_weight / options.undesirable_weight
    if 1 / _MAX_IMBALANCE <= imbalance <= _MAX_IMBALANCE:
        return
    heavier, lighter = ("desirable", "undesirable") if imbalance > 1 else ("undesirable", "desirable")
    log.warning(
        "%.3g%% of the replies are desirable, so the %s ones weigh %.3g times as much in the loss. "
        "--%s-weight %.3g balances them.",
        100 * desirable_share,
        heavier,
        max(imbalance, 1 / imbalance),
        lighter,
        options.desirable_weight * odds if imbalance > 1 else options.undesirable_weight / odds,
    )
