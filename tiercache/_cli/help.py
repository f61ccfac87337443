"""`--help` with whole summaries, and with flags under headings."""

import importlib
import inspect
from collections import UserDict
from collections.abc import Callable
from typing import Any

import click

from tiercache._cli.job_shape import job_options
from tiercache._cli.options import Command, with_dataset, with_place, with_settings
from tiercache._formats import registry

_STORE = {"endpoint_url", "profile", "no_sign_request", "requester_pays", "metadata_ttl"}
_COST = {"job", "job_cap", "day_cap", "network", "prices"}


def _added_by(decorator: Callable[[Command], Command]) -> set[str]:
    """Return the names of the flags that a decorator gives a command."""
    command = click.command("any")(decorator(lambda: None))
    return {str(one.name) for one in command.params if isinstance(one, click.Option)}


def _only_of(format: str) -> set[str]:
    """Return the names of the options that no other format has."""
    others = {option.name for name, entry in registry.FORMATS.items() if name != format for option in entry.options}
    return {option.name for option in registry.FORMATS[format].options} - others


def _sections() -> dict[str, set[str]]:
    place = _added_by(with_place)
    csv, video = _only_of("csv"), _only_of("video")
    return {
        "The data": _added_by(with_dataset) - registry.OPTIONS.keys(),
        "Its format": registry.OPTIONS.keys() - csv - video,
        "CSV files": csv,
        "Video": video,
        "The job that will read it": _added_by(job_options),
        "The store": _STORE,
        "Cost": _COST,
        "Which cache": place,
        "The daemon, when it starts": _added_by(with_settings) - place - _STORE - _COST,
    }


class SectionedCommand(click.Command):
    """A command whose help lists its own flags first, and then each complete set of shared flags under a heading."""

    @classmethod
    def of(cls, command: click.Command) -> "SectionedCommand":
        return cls(command.name, command.context_settings, command.callback, command.params, command.help)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = (one for one in self.get_params(ctx) if isinstance(one, click.Option))
        records = {one.name: record for one in flags if (record := one.get_help_record(ctx))}
        shared = {title: names for title, names in _sections().items() if names <= records.keys()}
        for title, names in {"Options": records.keys() - set().union(*shared.values()), **shared}.items():
            with formatter.section(title):
                formatter.write_dl([record for name, record in records.items() if name in names])


class LazyCommands(UserDict[str, Any]):
    """Commands by name. A module's name stands in for each until it is asked for, so that a command starts quickly."""

    def __getitem__(self, name: str) -> click.Command:
        if isinstance(module := self.data[name], str):
            self.data[name] = SectionedCommand.of(getattr(importlib.import_module(f"tiercache._cli.{module}"), name))
        command: click.Command = self.data[name]
        return command


class Commands(click.Group):
    """A group whose help gives the whole first paragraph for each command, which click would cut short."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        summaries = {name: inspect.cleandoc(one.help or "").split("\n\n")[0] for name, one in self.commands.items()}
        with formatter.section("Commands"):
            formatter.write_dl([(name, " ".join(text.split())) for name, text in sorted(summaries.items())])
