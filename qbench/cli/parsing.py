"""Where the command line differs from typer's: commands come in groups, and a dropped value is named."""

from __future__ import annotations

import copy
from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption

from qbench.cli.recording import warn

_HEADINGS = ("Kernels", "Models", "Benchmarks", "Results")  # any others follow these
_FIRST = "qmatmul"
_SECRET = ("token", "upload")  # a URL may hold a password


class Group(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in _HEADINGS}
        for name in sorted(self.commands, key=lambda name: name != _FIRST):
            command: Any = self.commands[name]
            summary = command.get_short_help_str(limit=2 * formatter.width)
            sections.setdefault(command.rich_help_panel, []).append((name.ljust(width), summary))
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The parser keeps only the last of an option's values, so a first pass collects them all."""
        collecting = copy.copy(self)
        collecting.params = [copy.copy(each) for each in self.params]
        single = [each for each in collecting.params if isinstance(each, TyperOption) and not each.multiple]
        for option in single:
            option.multiple = True
        given = collecting.make_parser(ctx).parse_args(list(args))[0]
        for option in single:
            values = given.get(option.name or "", [])
            if dropped := [value for value in dict.fromkeys(values) if value != values[-1]]:
                what = "the earlier value" if option.name in _SECRET else ", ".join(map(repr, dropped))
                spellings = "/".join([*option.opts, *option.secondary_opts])
                warn(f"{spellings} takes one value, so the last counts and {what} is dropped")
        return super().parse_args(ctx, args)
