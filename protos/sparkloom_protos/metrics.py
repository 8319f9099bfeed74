_LOWER_IS_BETTER = ("loss", "perplexity", "mse", "mae", "error")
_ERROR_RATES = ("wer", "cer")


def greater_is_better(metric: str) -> bool:
    """Judged by the name's ending, so that it serves the user's own metrics too."""
    return not metric.endswith(_LOWER_IS_BETTER) and metric.rpartition("_")[2] not in _ERROR_RATES
