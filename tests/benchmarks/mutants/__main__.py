"""The share of cosmic-ray's mutants that the conformance kit catches, with no other test's help.

python -m tests.benchmarks.mutants --seed 0 --count 100

Code that only validates, advises or prices is left out. The default profile judges each mutant on
virtual ranks, for at most 40 s of CPU time.

Lines that the compiled kernels bypass are judged under DETONATION_KERNEL=torch, and the GPU's top-k
under torch-only.
"""

import argparse
import difflib
import multiprocessing
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from cosmic_ray.mutating import mutate_code

from tests.benchmarks.mutants import reach
from tests.benchmarks.mutants.judging import verdict_on
from tests.benchmarks.mutants.sites import FOLDERS, sites, source_of

THOROUGH_CHECKS = ("oracle", "many", "large")


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--only", type=int, nargs="+", help="numbers of mutants to judge again")
    parser.add_argument("--rows", nargs="+", default=reach.ROWS, help="by default, all of them")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes at a time")
    parser.add_argument("--thorough", action="store_true", help="then try the thorough profile")
    parser.add_argument(
        "--seconds",
        type=float,
        default=40,
        help="of CPU time, after which a mutant counts as not caught; inf for no limit",
    )
    return parser.parse_args()


def main():
    options = read_options()
    os.environ["OMP_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("forkserver")
    preloaded = ["__main__", "torch._dynamo", "numba", "pandas", "matplotlib.figure"]
    context.set_forkserver_preload(preloaded)
    traces = reach.trace_all(context, options.rows, options.jobs)
    # A fault in making the copies would otherwise pass for a catch.
    control, cell = "rules/plain.py", reach.Cell("full", "oracle", "compiled")
    if verdict_on(context, control, source_of(control), {cell: 1}, 1)[0] != "survived":
        raise SystemExit("the kit fails an unchanged copy, so its verdicts would mean nothing")

    draw, found = random.Random(options.seed), sites()
    chosen = draw.sample(list(found), options.count)
    sample = [(*site, *draw.choice(found[site])) for site in chosen]

    def judge(number):
        file, (line, _), operator, occurrence = sample[number]
        source, began = source_of(file), time.monotonic()
        mutant = mutate_code(source, operator, occurrence)
        cells = {cell: traces[cell].seconds for cell in reach.cells_for(traces, file, line)}
        for cell in [c for c in cells if options.thorough and c.check in THOROUGH_CHECKS]:
            cells[cell._replace(profile="thorough")] = 40 * cells[cell]
        verdict, where = verdict_on(context, file, mutant, cells, options.seconds)
        change = difflib.ndiff(*([row.strip() for row in s.splitlines()] for s in (source, mutant)))
        title = f"{number:3} {verdict:13} {file}:{line}  {where}, {time.monotonic() - began:.0f} s"
        print("\n".join([title, *(f"    {row}" for row in change if row[0] in "+-")]), flush=True)
        return file.split("/")[0], verdict

    with ThreadPoolExecutor(options.jobs) as pool:
        verdicts = list(pool.map(judge, options.only or range(options.count)))
    print(f"Of {len(found):,} sites, {len(verdicts)} were mutated.")
    for folder in (*FOLDERS, "all"):
        counts = Counter(verdict for where, verdict in verdicts if folder in (where, "all"))
        print(f"{folder}: {dict(counts.most_common())}")


if __name__ == "__main__":
    main()
