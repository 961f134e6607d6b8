"""Every check on every scheme, as a table."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from reference.conformance.adapter import Adapter
from reference.conformance.checks import CHECKS, Result, choose, search


@dataclass(frozen=True)
class Report:
    """`results[scheme][check]`. It prints as a table of examples passed, then the failures."""

    results: dict[str, dict[str, Result]]

    @property
    def failures(self) -> dict[tuple[str, str], str]:
        return {
            (scheme, check): result.failure
            for scheme, row in self.results.items()
            for check, result in row.items()
            if result.failure is not None
        }

    @property
    def passed(self) -> bool:
        """Whether something was checked and nothing failed."""
        return self.examples > 0 and not self.failures

    @property
    def examples(self) -> int:
        return sum(result.examples for result in self._all())

    @property
    def compared(self) -> int:
        return sum(result.tally.compared for result in self._all())

    @property
    def excused(self) -> int:
        return sum(result.tally.excused for result in self._all())

    def _all(self) -> list[Result]:
        return [result for row in self.results.values() for result in row.values()]

    def table(self) -> str:
        rows = [["scheme", *next(iter(self.results.values()), {})]]
        for scheme, row in self.results.items():
            cells = ["FAIL" if r.error else str(r.examples or "-") for r in row.values()]
            rows.append([scheme, *cells])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in rows
        ]
        summary = f"Examples passed: {self.examples:,}. Checks failed: {len(self.failures)}."
        if self.compared:
            share = self.excused / self.compared
            summary += f" Of {self.compared:,} elements compared, rounding excused {share:.2%}."
        return "\n".join([*lines, summary])

    def __repr__(self) -> str:
        failures = [f"{scheme}, {check}: {text}" for (scheme, check), text in self.failures.items()]
        return "\n\n".join([self.table(), *failures])


def verify(
    adapter: Adapter,
    *,
    schemes: Sequence[str] | None = None,
    checks: Sequence[str] | None = None,
    progress: Callable[[list[tuple[str, str]]], Iterable[tuple[str, str]]] = iter,
    **options: Any,
) -> Report:
    """Run all checks, or the named ones, on all of an adapter's schemes, or the named ones.

    `progress` wraps the list of work, as `tqdm` does. The other options are those of `check`.
    """
    schemes = [choose("scheme", name, adapter.schemes) for name in schemes or adapter.schemes]
    checks = [choose("check", name, CHECKS) for name in checks or CHECKS]
    results: dict[str, dict[str, Result]] = {scheme: {} for scheme in schemes}
    for scheme, check in progress(list(itertools.product(schemes, checks))):
        results[scheme][check] = search(adapter, check, scheme, **options)
    return Report(results)
