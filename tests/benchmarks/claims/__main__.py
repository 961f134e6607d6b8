"""The papers' published results beside ours.

    python -m tests.benchmarks.claims [--only NAME] [--write]

The study is kept under results/study, so a run that is stopped resumes. Delete that folder to train
again, as after a change to a scheme's code.
"""

import argparse
import re
import sys
from collections import Counter

from tests.benchmarks.claims import demo_paper, desloc_paper, detonation_timings, losses
from tests.benchmarks.claims.verdicts import Finding, Verdict, table

PAGE = losses.ROOT / "docs" / "explanations" / "claims.md"
PAPERS = {
    "DeMo": [demo_paper.megabytes, losses.demo_losses],
    "DeToNATION": [detonation_timings.traffic, detonation_timings.speed, losses.detonation_losses],
    "DES-LOC": [desloc_paper.formulas, desloc_paper.days, losses.desloc_losses],
}
EXPERIMENTS = {run.__name__: run for runs in ([losses.study], *PAPERS.values()) for run in runs}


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
    parser.add_argument("--write", action="store_true", help="update the page and its plots")
    arguments = parser.parse_args()

    findings = {}
    for name in dict.fromkeys(arguments.only or EXPERIMENTS):
        finding = findings[name] = EXPERIMENTS[name]()
        print(f"## {name}\n\n{finding}\n")
        if arguments.write:
            if finding.claims:
                write(name, str(Finding(finding.claims)))
            for path, save in finding.files.items():
                save(losses.ROOT / "docs" / path)
    if len(findings) == len(EXPERIMENTS):
        print(tally(findings))
        if arguments.write:
            write("tally", tally(findings))


if __name__ == "__main__":
    main()
