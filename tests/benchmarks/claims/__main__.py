"""The papers' published results beside ours.

    python -m tests.benchmarks.claims [--only NAME] [--seconds N] [--write]

Each tuned scheme is kept under results/claims, so a run that is stopped resumes. Delete that folder
to train again, as after a change to a scheme's code.
"""

import argparse
import math
import re
import sys
from collections import Counter

from tests.benchmarks.claims import (
    demo_paper,
    desloc_paper,
    detonation_losses,
    detonation_timings,
    frontier,
)
from tests.benchmarks.claims.trials import ROOT, OutOfTime, Trials
from tests.benchmarks.claims.verdicts import Verdict, table

PAGE = ROOT / "docs" / "claims.md"
UNFINISHED = 3
PAPERS = {
    "DeMo": [demo_paper.megabytes, demo_paper.ablations, demo_paper.rivals],
    "DeToNATION": [
        detonation_timings.traffic,
        detonation_timings.speed,
        detonation_losses.schemes,
        detonation_losses.sign,
        detonation_losses.precision,
        detonation_losses.adamw,
    ],
    "DES-LOC": [
        desloc_paper.formulas,
        desloc_paper.days,
        desloc_paper.periods,
        desloc_paper.doubling,
        desloc_paper.variants,
    ],
}
EXPERIMENTS = {
    run.__name__: run for runs in (*PAPERS.values(), [frontier.frontier]) for run in runs
}


def tally(findings):
    rows = []
    for paper, runs in PAPERS.items():
        counts = Counter(claim.verdict for run in runs for claim in findings[run.__name__].claims)
        rows.append([paper, *(counts[verdict] for verdict in Verdict)])
    return table(["Claims", *(verdict.capitalize() for verdict in Verdict)], rows)


def write(name, text):
    """Replace what stands between the page's two comments for `name`."""
    block = re.compile(rf"(<!-- printed: {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    page, found = block.subn(lambda old: f"{old[1]}\n{text}\n\n{old[2]}", PAGE.read_text("utf-8"))
    if found != 1:
        sys.exit(f"{PAGE} must have one '<!-- printed: {name} -->', and has {found}")
    PAGE.write_text(page, "utf-8")


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.claims", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument(
        "--only", action="append", choices=EXPERIMENTS, help="one experiment; may be repeated"
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=math.inf,
        help=f"start no training after so long, and exit with {UNFINISHED} if some is left",
    )
    parser.add_argument("--write", action="store_true", help="update docs/claims.md and its plots")
    arguments = parser.parse_args()

    trials, findings = Trials(seconds=arguments.seconds), {}
    names = dict.fromkeys(arguments.only or EXPERIMENTS)
    for name in names:
        try:
            finding = findings[name] = EXPERIMENTS[name](trials)
        except OutOfTime as missing:
            print(f"Out of time in {name}, before {missing}. Run again to go on.", file=sys.stderr)
            continue
        print(f"## {name}\n\n{finding}\n")
        if arguments.write:
            write(name, f"{finding}\n\n`{parser.prog} --only {name}`")
            for stem, draw in finding.figures.items():
                draw().savefig(PAGE.parent / "images" / f"{stem}.png", dpi=110)
    if len(findings) == len(EXPERIMENTS):
        print(tally(findings))
        if arguments.write:
            write("tally", tally(findings))
    return 0 if len(findings) == len(names) else UNFINISHED


if __name__ == "__main__":
    sys.exit(main())
