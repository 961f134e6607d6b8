"""One colour for each scheme family, shared by every plot."""

import re
from collections import Counter
from collections.abc import Iterable

# Paul Tol's and Okabe and Ito's colours, which stay distinct under colour blindness.
FAMILY_COLOURS = {
    "full": "#000000",
    "nosync": "#999999",
    "demo": "#0072B2",
    "random": "#E69F00",
    "striding": "#56B4E9",
    "powersgd": "#999933",
    "diloco": "#009E73",
    "desloc": "#D55E00",
    "localadam": "#CC79A7",
    "localsgd": "#882255",
    "sparseloco": "#332288",
    "muloco": "#CC3311",
    "gossip": "#44AA99",
}
OTHER_COLOUR = "#8844EE"
LINE_STYLES = ("-", "--", ":", "-.")


def family(scheme: object) -> str:
    """The family of a scheme, of its text form or of its printed name.

    >>> family("diloco:period=30,compress=demo(topk=64)"), family("DES-LOC")
    ('diloco', 'desloc')
    """
    return re.sub(r"[-_ ]", "", re.split(r"[:(]", str(scheme))[0].lower())


def colour(scheme: object) -> str:
    """The colour of a scheme's family. Users' own schemes share one colour."""
    return FAMILY_COLOURS.get(family(scheme), OTHER_COLOUR)


def line_styles(schemes: Iterable[object]) -> list[dict[str, str]]:
    """Matplotlib keywords for each scheme: dashes tell apart lines of one colour.

    >>> [style["linestyle"] for style in line_styles(["demo:topk=8", "full", "demo:topk=4"])]
    ['-', '-', '--']
    """
    seen: Counter[str] = Counter()
    styles = []
    for shade in map(colour, schemes):
        styles.append({"color": shade, "linestyle": LINE_STYLES[seen[shade] % len(LINE_STYLES)]})
        seen[shade] += 1
    return styles
