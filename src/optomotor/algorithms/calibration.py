"""Temperature scaling (Guo et al. 2017): one factor on the logits, so that probabilities mean what they say."""

import numpy as np

FACTORS = (0.01, 200.0)
"""The range that is searched."""
MOST_LOGITS = 1_000_000


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def fit_logit_scale(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Give the factor, which is 1 / temperature, under which held-out labels are likeliest, and their mean loss.

    As in Platt's scaling, the labels are softened by one imagined mistake, so a few right answers give no certainty.
    """
    rows = slice(None, None, logits.size // MOST_LOGITS + 1)
    logits = logits[rows] - logits[rows].max(1, keepdims=True)
    doubt = 1 / (len(logits) + 2)
    true_logits = logits[np.arange(len(logits)), labels[rows]]
    wrong_logits = (logits.sum(1) - true_logits) / (logits.shape[1] - 1)
    target = float(np.mean((1 - doubt) * true_logits + doubt * wrong_logits))

    # The loss is convex in the factor. Its slope is the expected logit less the target's, so bisect on that.
    low, high = FACTORS
    for _ in range(16):
        factor = (low * high) ** 0.5
        expected = (softmax(factor * logits) * logits).sum(1).mean()
        low, high = (low, factor) if expected > target else (factor, high)
    loss = np.log(np.exp(factor * logits).sum(1)).mean() - factor * target
    return factor, float(loss)


def calibration_error(probabilities: np.ndarray, labels: np.ndarray, bins: int = 10) -> float:
    """The expected calibration error: the gap between confidence and accuracy, averaged over bins of confidence."""
    confidence = probabilities.max(1)
    gaps = (probabilities.argmax(1) == labels) - confidence
    return float(np.abs(np.bincount((confidence * bins).astype(int).clip(max=bins - 1), gaps)).sum() / len(labels))
