"""Scores over seeds, as Agarwal et al. 2021 advise: the interquartile mean, with a bootstrap interval."""

from collections.abc import Sequence
from typing import Any

import numpy as np

RESAMPLES = 2000


def interquartile_mean(scores: Any) -> Any:
    """Along the last axis: the mean of the middle half. A score on a quartile counts in part."""
    count = np.shape(scores)[-1]
    return np.sort(scores) @ np.diff((np.arange(count + 1) / count).clip(0.25, 0.75)) * 2


def summarised(scores: Sequence[float | None]) -> dict[str, Any] | None:
    """With a 95% interval, which one seed cannot give."""
    if not scores or None in scores:
        return None
    resampled = interquartile_mean(np.random.default_rng(0).choice(np.array(scores), (RESAMPLES, len(scores))))
    interval = np.percentile(resampled, [2.5, 97.5]).tolist() if len(scores) > 1 else None
    return {"iqm": float(interquartile_mean(scores)), "interval": interval}
