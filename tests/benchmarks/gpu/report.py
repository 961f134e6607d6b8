"""The report is a Markdown file that shows, at any moment, all that the parts have given."""

from tabulate import tabulate


class Report:
    """A report rewrites its file whenever a part gives more, and prints each part that is over."""

    def __init__(self, path, names):
        self.failed, self.skipped = [], []
        self._path = path
        self._sections = {name: f"## {name}: not started" for name in names}
        self._verdict = "The command has not finished."
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def update(self, outcome):
        text = section(outcome)
        if text != self._sections[outcome.name]:
            self._sections[outcome.name] = text
            self._write()
        if outcome.is_over:
            print(text, end="\n\n", flush=True)
            if outcome.failure:
                self.failed.append(outcome.name)
            elif outcome.skipped:
                self.skipped.append(outcome.name)

    def finish(self):
        self._verdict = "Every check that ran passed."
        if self.failed:
            self._verdict = f"Failed: {', '.join(self.failed)}."
        if self.skipped:
            self._verdict += f" Skipped: {', '.join(self.skipped)}."
        self._write()
        print(self._verdict, flush=True)

    def _write(self):
        # Through a rename, so that a kill at any moment leaves a whole report.
        draft = self._path.with_name(f"{self._path.name}.tmp")
        draft.write_text(
            "\n\n".join(["# make gpu", self._verdict, *self._sections.values()]) + "\n"
        )
        draft.replace(self._path)


def section(outcome):
    paragraphs = [f"## {outcome.name}: {state(outcome)}"]
    if outcome.skipped:
        paragraphs.append(outcome.skipped)
    if outcome.rows:
        paragraphs.append(tabulate(outcome.rows, "keys", "github", floatfmt=".3f"))
    paragraphs += outcome.notes
    if outcome.failure:
        paragraphs.append(f"It failed because {outcome.failure}.")
        if outcome.output_tail:
            paragraphs.append(f"Its output ended with:\n\n```text\n{outcome.output_tail}\n```")
    return "\n\n".join(paragraphs)


def state(outcome):
    if not outcome.is_over:
        return f"running, for at most {outcome.limit:.0f} s"
    word = "FAILED" if outcome.failure else "skipped" if outcome.skipped else "passed"
    return f"{word} ({outcome.seconds:.0f} s of {outcome.limit:.0f})"
