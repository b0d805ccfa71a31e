import math
import statistics


def paired_difference(
    differences: list[float], test_share: float, comparisons: int = 1
) -> tuple[float, float, float]:
    """The mean, its standard error, and half its 95% interval.

    Folds share training graphs, so the interval has the correction of Nadeau & Bengio (2003). With
    Bonferroni's, the intervals of several `comparisons` hold together.
    """
    from scipy import stats  # Slow to import.

    count, deviation = len(differences), statistics.stdev(differences)
    corrected = deviation * math.sqrt(1 / count + test_share / (1 - test_share))
    half_interval = float(stats.t.ppf(1 - 0.025 / comparisons, count - 1)) * corrected
    return statistics.fmean(differences), deviation / math.sqrt(count), half_interval
