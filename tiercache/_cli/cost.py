"""Commands about money."""

import click

COMMANDS: list[click.Command] = []
