"""The `detonation` command."""

import pkgutil
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import typer

from simulator.cli import commands


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Train neural networks over slow networks: simulate, predict, verify, run.",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(lambda: None)
    for module in pkgutil.iter_modules(commands.__path__):
        app.command()(getattr(import_module(f"{commands.__name__}.{module.name}"), module.name))
    return app


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command. A mistake in the input ends in one line and exit status 2."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _tell("warning", message)
        try:
            status = build_app()(args=arguments, prog_name="detonation", standalone_mode=False)
        except typer.TyperException as error:
            status = _refuse(f"{error.format_message().rstrip('.')}; see --help")
        except (ValueError, OSError) as error:
            status = _refuse(error)
    sys.exit(status or 0)


def _refuse(cause: object) -> int:
    _tell("error", cause)
    return 2


def _tell(kind: str, message: object) -> None:
    print(f"{kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)
