"""The rules that turn measurements into verdicts, and the tables that show both."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from tabulate import tabulate

FIGURE_TOLERANCE = 0.1
SIMILAR_LOSS = 0.01


class Verdict(StrEnum):
    REPRODUCED = "reproduced"
    SAME_TREND = "same trend"
    NOT_REPRODUCED = "not reproduced at this scale"
    UNDECIDED = "cannot be decided at this scale"
    NOT_TESTABLE = "not testable here"


class Claim(NamedTuple):
    published: str
    ours: str
    verdict: Verdict


@dataclass(frozen=True)
class Finding:
    """What one experiment prints. `files` maps a path under docs to a function that writes it."""

    claims: list[Claim]
    evidence: list[str] = field(default_factory=list)
    files: dict = field(default_factory=dict)

    def __str__(self):
        claims = [table(["Published", "Ours", "Verdict"], self.claims)] if self.claims else []
        return "\n\n".join(claims + self.evidence)


def table(headings, rows):
    """Markdown without padding, so that one long cell does not widen every row."""
    padded = tabulate(rows, headings, "github", disable_numparse=True).splitlines()
    lines = [" ".join(line.split()) for line in padded]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[2:]])


def percent(gap):
    return f"{gap.mean:+.1%} ± {gap.high - gap.mean:.1%}".replace("-", "\N{MINUS SIGN}")


def ranking(published, gaps):
    """Each of the labelled `gaps` is an interval for a difference that the paper has below zero."""
    found = {gap.verdict for gap in gaps.values()}
    if "worse" in found:
        verdict = Verdict.NOT_REPRODUCED
    else:
        verdict = Verdict.REPRODUCED if found == {"better"} else Verdict.UNDECIDED
    return Claim(
        published, "; ".join(f"{label} {percent(g)}" for label, g in gaps.items()), verdict
    )


def likeness(published, gap):
    """That a loss is not much above another takes a narrow interval, not just an unclear one."""
    if gap.low > SIMILAR_LOSS:
        verdict = Verdict.NOT_REPRODUCED
    else:
        verdict = Verdict.REPRODUCED if gap.high <= SIMILAR_LOSS else Verdict.UNDECIDED
    return Claim(published, percent(gap), verdict)


def trend(holds):
    return Verdict.SAME_TREND if holds else Verdict.NOT_REPRODUCED


def judge_figures(ours, published, *, same_trend=False):
    close = all(abs(a / b - 1) <= FIGURE_TOLERANCE for a, b in zip(ours, published, strict=True))
    return Verdict.REPRODUCED if close else trend(same_trend)


def listed(values, form):
    return " / ".join(format(value, form) for value in values)
