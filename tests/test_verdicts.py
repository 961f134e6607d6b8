"""The rules by which the claims page turns losses into verdicts."""

import pytest

from tests.benchmarks.claims.frontier import efficient
from tests.benchmarks.claims.trials import Result
from tests.benchmarks.claims.verdicts import Verdict, judge_figures, ranking


def result(loss, sent=0.0):
    """Three seeds with a standard deviation of 0.1."""
    return Result("demo", 0.01, [], [loss - 0.1, loss, loss + 0.1], [], sent)


WIN, TIE, LOSS = ((result(2), result(2 + gap)) for gap in (0.21, 0.19, -0.21))


@pytest.mark.parametrize(
    ("pairs", "mostly", "verdict"),
    [
        ([WIN, WIN], False, Verdict.REPRODUCED),
        ([WIN, TIE], False, Verdict.SAME_TREND),
        ([TIE, TIE], False, Verdict.NOT_REPRODUCED),
        ([WIN, WIN, LOSS], False, Verdict.NOT_REPRODUCED),
        ([WIN, WIN, LOSS], True, Verdict.REPRODUCED),
        ([WIN, LOSS], True, Verdict.NOT_REPRODUCED),
    ],
)
def test_a_ranking_counts_only_beyond_the_spread(pairs, mostly, verdict):
    assert ranking("", dict(enumerate(pairs)), mostly=mostly).verdict == verdict


def test_every_figure_must_be_within_a_tenth():
    assert judge_figures([109, 0.91], [100, 1]) == Verdict.REPRODUCED
    assert judge_figures([109, 0.89], [100, 1]) == Verdict.NOT_REPRODUCED
    assert judge_figures([109, 0.89], [100, 1], same_trend=True) == Verdict.SAME_TREND


def test_the_frontier_keeps_what_nothing_cheaper_matches():
    cheap, worse, better = result(3, sent=1), result(3, sent=2), result(2, sent=3)
    assert efficient([better, worse, cheap]) == [cheap, better]
