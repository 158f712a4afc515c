"""Spellings of flags that Typer has no way to declare."""

from __future__ import annotations

from typing import Any

from typer.core import TyperCommand

from scalable_fa.data.addresses import redacted

LIST_TYPE = "<list[str]>"


class Command(TyperCommand):
    """A command whose `--detrend` may lack its degree, and whose `--with` takes all the files that a shell gives it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = {flag for parameter in self.params for flag in parameter.opts}
        arguments = sum(parameter.param_type_name == "argument" for parameter in self.params)
        if "--detrend" in flags:
            args = _with_degree(args)
        if "--with" in flags and not any(word.startswith("-") for word in args[:arguments]):
            args = _with_each_file(args)
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if isinstance(message := getattr(error, "message", None), str):  # a usage error quotes the bad value
                vars(error)["message"] = redacted(message)
            raise

    def get_help(self, ctx: Any) -> str:
        """Without the Python type that Typer puts after an argument that takes several values."""
        return super().get_help(ctx).replace(LIST_TYPE, " " * len(LIST_TYPE))


def _with_degree(args: list[str]) -> list[str]:
    spelt = []
    for word, following in zip(args, [*args[1:], ""], strict=False):
        if word == "--detrend" and not following.removeprefix("-").isdecimal():
            spelt.append("--detrend=1")
        else:
            spelt.append("--detrend=0" if word == "--no-detrend" else word)
    return spelt


def _with_each_file(args: list[str]) -> list[str]:
    """`--with a b` as `--with a --with b`, or `b` would join the first field."""
    spelt: list[str] = []
    for word in args:
        if spelt[-2:-1] == ["--with"] and not word.startswith("-"):
            spelt.append("--with")
        spelt.append(word)
    return spelt
