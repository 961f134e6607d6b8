"""The `detonation` command."""

import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from simulator.cli import commands


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Train neural networks over slow networks: simulate, predict, verify, run.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(lambda: None)
    for module in pkgutil.iter_modules(commands.__path__):
        app.command()(getattr(import_module(f"{commands.__name__}.{module.name}"), module.name))
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A mistake in the input ends in one line and exit status 2."""
    try:
        build_app()(args=arguments, prog_name="detonation")
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
