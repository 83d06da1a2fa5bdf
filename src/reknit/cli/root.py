"""The command that all the others are under."""

from typing import Any

from typer.core import TyperGroup


class RootCommand(TyperGroup):
    """The `reknit` command. In its help a flag shows no type, where Typer would make it look as if it took a value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Read the command line, once every command's flags are ready for its help."""
        commands: list[Any] = [self]
        while commands:
            command = commands.pop()
            commands += getattr(command, "commands", {}).values()
            for parameter in command.get_params(ctx):
                if getattr(parameter, "is_flag", False):
                    parameter.metavar = ""
        return super().parse_args(ctx, args)
