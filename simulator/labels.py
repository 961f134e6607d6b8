"""The labels that tables, plots and commands give to schemes.

A scheme's text form leaves out its defaults, but a reader needs those that say how much it sends.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import fields

import detonation as dt
from detonation.driver import (
    qualified_text,
    runnable_name,
    without_notices,
    write,
    write_only,
    written,
)


class NoRunnableTextError(ValueError):
    """Raised if a scheme cannot be passed to another process as text. The message says why."""


def runnable_text(scheme: dt.Scheme, spell_out: bool = False) -> str:
    """Return a scheme's text for a command line, with a user's classes named as FILE.py:NAME.

    >>> runnable_text(dt.Random(wire="bf16"), spell_out=True)
    'random:fraction=1/16,wire=bf16'
    """
    try:
        spelt = dt.parse_scheme(explicit_labels([str(scheme)])[0])
        text = write(scheme, runnable_name, written(spelt) if spell_out else ())
        if dt.parse_scheme(text, files=True) == scheme:  # Its files are loaded, so none is run.
            return text
    except LookupError as error:
        raise NoRunnableTextError(
            f"{error} is defined in a notebook, a script or a function; move it to the top level of"
            f" a file of its own, and name it as FILE.py:{error}."
        ) from None
    except ValueError:
        pass
    raise NoRunnableTextError(
        f"An option of {type(scheme).__name__} cannot be written as text; build the scheme in a"
        " file, and name that instance as FILE.py:NAME."
    )


def explicit_labels(
    labels: Iterable[str], schemes: Sequence[dt.Scheme] | None = None, omit: Collection[str] = ()
) -> list[str]:
    """Add to each scheme's label the default options that say how much the scheme sends.

    A label that is not a scheme's text form is left as it is.

    A label that is only a part of another of its family also gets the options that they differ in.

    Args:
        schemes: What each row ran. No default is added that is not true of it.
        omit: Options that are shown elsewhere, as in a column of their own.

    >>> explicit_labels(["random", "full", "full:wire=bf16", "my own"])
    ['random:fraction=1/16', 'full:wire=fp32', 'full:wire=bf16', 'my own']
    """
    originals = list(labels)
    labels = list(originals)
    ran: Sequence[dt.Scheme | None] = schemes or [None] * len(labels)
    parsed = {n: scheme for n, label in enumerate(labels) if (scheme := _read(label, ran[n]))}
    stated = {n: written(scheme) | _amounts(scheme) for n, scheme in parsed.items()}
    for n, scheme in parsed.items():
        names = set(stated[n])
        for m, other in parsed.items():
            if type(other) is type(scheme) and _alike(scheme, other, stated[n]) == stated[n]:
                names |= stated[m]
        names = written(scheme) | _alike(scheme, schemes[n] if schemes else scheme, names)
        labels[n] = write_only(scheme, names - set(omit))
    # Labels that were distinct must stay so, unless another column tells them apart.
    return labels if omit or len(set(labels)) == len(set(originals)) else originals


def _read(label: str, ran: dt.Scheme | None) -> dt.Scheme | None:
    """Return the scheme of which `label` is the text form, or None if it is any other label.

    The label of the scheme that `ran` is parsed with its classes' modules, so that no other class
    of the same name is taken for one of them.
    """
    text = qualified_text(ran) if isinstance(ran, dt.Scheme) and label == str(ran) else label
    try:
        with without_notices():
            scheme = dt.parse_scheme(text)
    except ValueError:
        return None
    name, _, options = label.partition(":")
    is_text_form = name == str(scheme).partition(":")[0] and " " not in options
    return scheme if is_text_form else None


def _amounts(scheme: dt.Scheme) -> set[str]:
    """Return the names of the options that set how much a scheme sends."""
    names = {"period", "fraction", scheme.knob and scheme.knob.option}
    return {field.name for field in fields(scheme) if field.name in names}


def _alike(scheme: dt.Scheme, other: dt.Scheme, names: set[str]) -> set[str]:
    """Return those of the options `names` in which two schemes agree."""
    return {name for name in names if getattr(scheme, name) == getattr(other, name, None)}
