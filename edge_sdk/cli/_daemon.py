"""What the command lines of the two daemons share."""

from pathlib import Path

import click


class RunByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        first, second = [*args, "-", "-"][:2]
        # `run` takes one file, so a word before another is a mistyped command.
        if first not in self.commands and not first.startswith("-") and second.startswith("-"):
            args = ["run", *args]
        return super().parse_args(ctx, args)


settings_argument = click.argument("settings", type=Path, metavar="TOML")
