"""The rules that turn measurements into verdicts, and the tables that show both."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from tabulate import tabulate

from simulator.costs.units import Size

FIGURE_TOLERANCE = 0.1


class Verdict(StrEnum):
    REPRODUCED = "reproduced"
    SAME_TREND = "same trend"
    NOT_REPRODUCED = "not reproduced at this scale"
    NOT_TESTABLE = "not testable here"


class Claim(NamedTuple):
    published: str
    ours: str
    verdict: Verdict


@dataclass(frozen=True)
class Finding:
    """What one experiment prints. `figures` maps a file's stem to a function that draws it."""

    claims: list[Claim]
    evidence: list[str] = field(default_factory=list)
    figures: dict = field(default_factory=dict)

    def __str__(self):
        claims = [table(["Published", "Ours", "Verdict"], self.claims)] if self.claims else []
        return "\n\n".join(claims + self.evidence)


def table(headings, rows):
    """Markdown without padding, so that one long cell does not widen every row."""
    padded = tabulate(rows, headings, "github", disable_numparse=True).splitlines()
    lines = [" ".join(line.split()) for line in padded]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[2:]])


def loss_table(results):
    rows = [(f"`{r.scheme}`", Size(r.bytes_per_step), f"{r.lr:.2g}", r) for r in results]
    return table(["Scheme", "Sent a step", "Rate", "Loss"], [[*map(str, row)] for row in rows])


def order(first, second):
    """-1 if the first has the lower loss, 1 if the second has, and 0 if their spreads overlap."""
    gap = first.loss - second.loss
    return 0 if abs(gap) <= first.spread + second.spread else -1 if gap < 0 else 1


def difference(first, second):
    change = f"{first.loss / second.loss - 1:+.1%}".replace("-", "\N{MINUS SIGN}")
    return change if order(first, second) else f"{change} (inside the spread)"


def ranking(published, pairs, *, mostly=False):
    """`pairs` maps a label to two results, of which the paper has the first at the lower loss."""
    orders = [order(*pair) for pair in pairs.values()]
    wins, losses = orders.count(-1), orders.count(1)
    if wins == len(orders) or (mostly and 2 * wins > len(orders)):
        verdict = Verdict.REPRODUCED
    else:
        verdict = trend(wins > 0 and losses == 0)
    ours = "; ".join(f"{label} {difference(*pair)}" for label, pair in pairs.items())
    return Claim(published, ours, verdict)


def trend(holds):
    return Verdict.SAME_TREND if holds else Verdict.NOT_REPRODUCED


def judge_figures(ours, published, *, same_trend=False):
    close = all(abs(a / b - 1) <= FIGURE_TOLERANCE for a, b in zip(ours, published, strict=True))
    return Verdict.REPRODUCED if close else trend(same_trend)


def listed(values, form):
    return " / ".join(format(value, form) for value in values)
