"""What the command lines of the two daemons share."""

from pathlib import Path

import click


class RunByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in self.commands and not args[0].startswith("-"):
            args = ["run", *args]
        return super().parse_args(ctx, args)


settings_argument = click.argument("settings", type=Path, metavar="TOML")
