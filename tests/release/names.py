"""The public names, with the arguments of each and the flags of each command."""

import inspect
import pkgutil
import re
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path

import typer

import detonation as dt
import reference as ref
from simulator.cli import build_app

MODULES = ["detonation", "simulator", "simulator.verification", "reference"]
MODULES += ["reference.conformance"]
MODULES += [f"detonation.integrations.{n}" for n in ("accelerate", "lightning", "transformers")]

# These are the members that the guide to extending and the classes' docstrings name, besides their
# options. A shard's attributes are pinned by the methods that use them, as only a live one has all.
FOR_EXTENDING = {
    "detonation.Rule": "decays direction elementwise needs_whole_matrix on_whole_matrix default_lr"
    " tunable states descend",
    "detonation.Wire": "encode decode keeps_error mean swap",
    "detonation.Scheme": "states stages weights_are for_tensors knob tunable default_lr",
    "detonation.Selector": "count select shared",
    "detonation.Stage": "timing",
    "detonation.State": "",
    "detonation.Shard": "",
    "detonation.Collective": "",
    "reference.Rule": "decays direction states",
    "reference.Wire": "round",
    "reference.Scheme": "initial_state step",
}
# Users never build these, so their arguments are internal.
ONLY_GIVEN = ["detonation.Shard", "simulator.Snapshot"]


def documented():
    """Each documented name of the release that is imported, with its arguments or flags."""
    pages = Path(dt.__file__).parents[1].glob("docs/**/*.md")
    manual = "\n".join(page.read_text() for page in pages)
    names = []
    for module in map(import_module, MODULES):
        for name in (f"{module.__name__}.{own}" for own in module.__all__):
            names += [name, *(f"{name}.{member}" for member in _members(name, manual))]
    return {name: None if name in ONLY_GIVEN else arguments(name) for name in names} | flags()


def flags():
    app = typer.main.get_command(build_app())
    commands = {"command": app} | {f"command {name}": own for name, own in app.commands.items()}
    return {name: [" ".join(sorted(p.opts)) for p in own.params] for name, own in commands.items()}


def exists(name):
    owner, _, member = name.rpartition(".")
    try:
        found = pkgutil.resolve_name(owner)
    except (AttributeError, ImportError):
        return False
    return hasattr(found, member) or member in _options(found)


def arguments(name):
    """Those that may be given by position come first, in order. `*` follows them."""
    owner, _, member = name.rpartition(".")
    value = getattr(pkgutil.resolve_name(owner), member, None)
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return []
    listed = []
    for own, parameter in inspect.signature(value).parameters.items():
        if parameter.kind >= parameter.KEYWORD_ONLY and "*" not in listed:
            listed.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        listed.append(f"{stars}{own}{default}".partition(" at 0x")[0])
    return listed


def _options(value):
    return [f.name for f in fields(value)] if is_dataclass(value) else getattr(value, "_fields", [])


def _members(name, manual):
    value = pkgutil.resolve_name(name)
    if inspect.ismodule(value):
        return [own for own in ("SCHEMES", *value.ALL_SCHEMES) if hasattr(value, own)]
    if not inspect.isclass(value) or name.startswith("detonation.integrations"):
        return []
    if name in FOR_EXTENDING or issubclass(value, (dt.Rule, dt.Scheme, ref.Rule, ref.Scheme)):
        methods = FOR_EXTENDING.get(name, "").split()
    else:
        ours = [kind for kind in value.__mro__ if kind.__module__.split(".")[0] in MODULES]
        text = "\n".join([manual, *(kind.__doc__ or "" for kind in ours)])
        named = {*re.findall(r"[`.](\w+)", text), *re.findall(r"\w+(?=[\w, ]*: )", value.__doc__)}
        members = {own: member for kind in ours for own, member in vars(kind).items()}
        if name.startswith("simulator."):  # The manual leaves many of these to `help`.
            named |= {own for own, member in members.items() if member.__doc__}
        methods = members.keys() & named
    return sorted({own for own in (*_options(value), *methods) if not own.startswith("_")})
