"""The share of cosmic-ray's mutants that the conformance kit catches, with no other test's help.

python -m tests.benchmarks.mutants --seed 0 --count 120
"""

import argparse
import ast
import difflib
import itertools
import multiprocessing
import os
import random
import re
import resource
import shutil
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code

PACKAGE = Path(__file__).parents[2] / "detonation"
FOLDERS = ("schemes", "rules", "wires", "kernels")
# Another kind of operator, such as << for *, would be a type error, which any test catches.
KINDS = (
    "Add|Sub|Mul|Div|FloorDiv|Mod",
    "LShift|RShift|BitOr|BitAnd|BitXor",
    "Eq|NotEq|Lt|LtE|Gt|GtE",
)
OPERATORS = "|".join(
    [rf"Replace\w+Operator_({kind})_({kind})" for kind in KINDS]
    + [r"ReplaceBinaryOperator_Pow_Mul", "ReplaceUnaryOperator_Delete_USub", "NumberReplacer"]
)
# These advise, price or validate, and take no part in a step.
NO_STEP = re.compile(
    r"__post_init__|_check\w*|tunable|default_lr|lr_on|gain|_rule_input|boost|LARGEST_BOOST|flops"
    r"|knob|_block|_with_period|_backlog|MAX_CHUNK|drift_bounds|psi"
)
# The rows of the table that run a file. Judging by these alone saves time, and can only miss more.
ROWS = {
    "demo|bases|tiling|/(selection|slabs|padded|tiles|vectors|factors|fast_dct)|sparse": [
        "demo",
        "diloco",
    ],
    "subsampling|compressor|randomness|shuffle": ["random", "striding", "demo", "powersgd"],
    "powersgd": ["powersgd"],
    "local_|theory": ["desloc", "diloco", "localadam", "localsgd"],
    "": ["full", "demo", "desloc", "nosync", "random"],
}
BYTES = 16 * 2**30
VERDICTS = {0: "survived", 10: "wrong result", 11: "raised", 12: "thorough only", None: "hung"}


def spans_to_spare(source):
    for node in ast.walk(ast.parse(source)):
        names = [getattr(node, "name", ""), *map(ast.unparse, getattr(node, "targets", []))]
        is_spared = isinstance(node, ast.Raise) or any(NO_STEP.fullmatch(n or "") for n in names)
        annotations = [getattr(node, "annotation", None), getattr(node, "returns", None)]
        for own in filter(None, [node if is_spared else None, *annotations]):
            yield (own.lineno, own.col_offset), (own.end_lineno, own.end_col_offset)


def sites():
    """For each number and operator in the source, the ways to change it."""
    names = [n for n in sorted(plugins.operator_names()) if re.fullmatch(f"core/({OPERATORS})", n)]
    found = defaultdict(list)
    for path in sorted(path for folder in FOLDERS for path in (PACKAGE / folder).rglob("*.py")):
        source = path.read_text("utf-8")
        nodes, spared = list(ast_nodes(get_ast(source))), list(spans_to_spare(source))
        for name in names:
            operator = plugins.get_operator(name)()
            starts = [start for node in nodes for start, _ in operator.mutation_positions(node)]
            for occurrence, start in enumerate(starts):
                if not any(first <= start < last for first, last in spared):
                    found[path.relative_to(PACKAGE), start].append((operator, occurrence))
    return found


def judge(folder, file):
    """Runs in a process of its own, whose exit status is the verdict."""
    sys.path.insert(0, folder)
    resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    import detonation
    from reference.conformance import CHECKS, ConformanceError
    from reference.conformance.checks import search
    from simulator.verification import OnVirtualRanks
    from tests.extending.methods import TWINS

    assert detonation.__file__.startswith(folder)
    rows = next(rows for pattern, rows in ROWS.items() if re.search(pattern, file))
    if re.search("demo|compressor|sparse|dense", file):  # No built-in wire keeps its error.
        rows = [*rows, *(f"{name}:wire=nibbles" for name in ("demo", "random", "full"))]
        rows += ["demo:topk=2,chunk=32,basis=random,alpha=0.5,wire=nibbles"]
    adapter = OnVirtualRanks(*rows, twins=TWINS)
    has_twin = re.search("demo|kernels/(?!compiled)", file)
    for profile, checks in (("quick", CHECKS), ("thorough", ["many", "large"])):
        for kernel in ("compiled", "torch") if has_twin else ("compiled",):
            os.environ["DETONATION_KERNEL"] = kernel
            for check, row in itertools.product(checks, adapter.schemes):
                result = search(adapter, check, row, profile=profile, shrink_attempts=0)
                if result.error and profile == "quick":
                    os._exit(10 if isinstance(result.error, ConformanceError) else 11)
                if result.error:
                    os._exit(12)


def verdict_on(context, file, source, seconds=None):
    with tempfile.TemporaryDirectory() as folder:
        # Numba would not notice a change in a file that a cached kernel only calls.
        stale = ["*.nb?"] if re.search("compiled|kernels/__init__", str(file)) else []
        copy = Path(folder, "detonation")
        shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns(*stale))
        (copy / file).write_text(source, "utf-8")
        process = context.Process(target=judge, args=(folder, str(file)))
        process.start()
        process.join(seconds)
        verdict = VERDICTS.get(process.exitcode, "raised")
        process.kill()
        process.join()
        return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=120)
    parser.add_argument("--only", type=int, nargs="+", help="numbers of mutants to judge again")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "numba", "pandas", "reference.conformance"])
    control, began = Path("schemes/demo/scheme.py"), time.monotonic()  # It has the most rows.
    if verdict_on(context, control, (PACKAGE / control).read_text("utf-8")) != "survived":
        sys.exit("the kit fails the unchanged code, so its verdicts would mean nothing")
    patience = 3 * (time.monotonic() - began)  # A fixed limit would flatter a slow machine.

    draw, found = random.Random(options.seed), sites()
    sample = [
        (*site, *draw.choice(found[site])) for site in draw.sample(list(found), options.count)
    ]

    def run(number):
        file, (line, _), operator, occurrence = sample[number]
        source = (PACKAGE / file).read_text("utf-8")
        mutant = mutate_code(source, operator, occurrence)
        verdict = verdict_on(context, file, mutant, patience)
        change = difflib.ndiff(*([row.strip() for row in s.splitlines()] for s in (source, mutant)))
        shown = [f"    {row}" for row in change if row[0] in "+-" and verdict == "survived"]
        print("\n".join([f"{number:3} {verdict:13} {file}:{line}", *shown]), flush=True)
        return verdict

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        verdicts = Counter(pool.map(run, options.only or range(options.count)))
    print(
        f"Of {len(found):,} sites, {verdicts.total()} were mutated: {dict(verdicts.most_common())}"
    )


if __name__ == "__main__":
    main()
