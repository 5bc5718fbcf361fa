"""The family of all causal models that transformers implements. Start at `family.py`."""

from glmtune.compat.transformers import import_models_with_one_scan

import_models_with_one_scan()
