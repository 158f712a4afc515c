"""The `scalable-fa` command. Commands import the numerical libraries only when they run."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from scalable_fa import __version__
from scalable_fa.cli import apply, fit, info, update
from scalable_fa.cli.flags import Command


class CommandWithRotations(Command):
    """A command that looks up the names of the rotations only when its help is shown, since that imports NumPy."""

    def get_help(self, ctx: Any) -> str:
        for parameter in self.params:
            if parameter.name == "rotation":
                from scalable_fa.algebra.rotation.methods import ROTATIONS

                names = ", ".join(name for name, method in ROTATIONS.items() if not method.needs_target)
                vars(parameter)["help"] = vars(parameter)["help"].format(rotations=names)
        return super().get_help(ctx)


app = typer.Typer(
    help="PCA, probabilistic PCA, factor analysis and its mixtures, ICA, MCA and CCA for data larger than memory.",
    epilog="Exit codes: 0 done, 1 failed, 2 bad usage or input, 3 written but not converged, 75 try later.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    fit.demo,
    info.inspect,
    fit.fit,
    fit.select,
    apply.transform,
    apply.impute,
    apply.forecast,
    apply.score,
    apply.monitor,
    apply.contributions,
    apply.predict,
    apply.remove,
    apply.regress,
    apply.bootstrap,
    update.update,
    fit.plan,
    info.info,
    info.export,
    info.report,
):
    app.command(cls=CommandWithRotations, short_help=command.__doc__)(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"scalable-fa {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="scalable-fa")
