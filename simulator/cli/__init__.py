"""The `detonation` command."""

import pkgutil
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

from detonation.driver import where_raised
from simulator.cli import commands
from simulator.cli.schemes import SCHEMES_HELP

EXAMPLE = "detonation compare -s full -s demo:topk=64 --nodes 4 --bandwidth 100Mbps"


class _Command(TyperCommand):
    """Of an option that is given twice, Typer keeps the last and says nothing."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter(given).items():
            if times > 1 and not option.multiple:
                if option.name == "scheme":
                    raise ValueError(f"{self.name} takes one scheme; compare and plan take several")
                warnings.warn(f"{option.opts[0]} is repeated, and the last counts", stacklevel=1)
        return super().parse_args(ctx, args)


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Train neural networks over slow networks: simulate, predict, verify, run.",
        epilog=f"{SCHEMES_HELP}\n\n\b\nFor example:\n  {EXAMPLE}",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_before_any_command)
    for module in pkgutil.iter_modules(commands.__path__):
        command = getattr(import_module(f"{commands.__name__}.{module.name}"), module.name)
        takes_a_scheme = {"scheme", "schemes"} & command.__annotations__.keys()
        lists = takes_a_scheme and module.name != "vectors"  # which takes names alone
        summary = command.__doc__.partition("\n")[0]  # Typer would cut it short.
        epilog = SCHEMES_HELP if lists else None
        app.command(cls=_Command, short_help=summary, epilog=epilog)(command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"detonation-toolkit {version('detonation-toolkit')} (torch {version('torch')})")
        raise typer.Exit


def _before_any_command(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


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
            place = where_raised(error)
            status = _refuse(f"{error} ({place})" if place else error)
    sys.exit(status or 0)


def _refuse(cause: object) -> int:
    _tell("error", cause)
    return 2


def _tell(kind: str, message: object) -> None:
    print(f"{kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)
