"""The `tiercache` command. Exit codes: 0 for success, 1 for failure, 2 for misuse, 130 for interruption."""

import logging
import sys

import click

from tiercache._base.version import __version__
from tiercache._cli.help import Commands, LazyCommands
from tiercache._client import stages
from tiercache.errors import ConfigError, TiercacheError

# Each command, and the module of this package that defines it under that name.
_MODULES = {
    **dict.fromkeys(("serve", "status", "stop", "verify"), "daemon"),
    **dict.fromkeys(("ls", "evict"), "contents"),
    **{name: name for name in ("warm", "pack", "stats", "cost", "estimate")},
    **dict.fromkeys(("run", "gateway"), "gateway"),
    "index": "indexing",
    "doctor": "doctor.command",
}


@click.group(
    cls=Commands,
    commands=LazyCommands(_MODULES),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="\b\nFor Tab completion in bash, put this in ~/.bashrc:\n"
    '  eval "$(_TIERCACHE_COMPLETE=bash_source tiercache)"',
)
@click.version_option(__version__, prog_name="tiercache")
def cli() -> None:
    """A node-local cache that feeds training jobs from object storage, and says what it cost."""


@cli.command()
@click.option("--epochs", type=click.IntRange(min=1), default=3, show_default=True, help="How many epochs to train.")
def demo(epochs: int) -> None:
    """Train a small model from an embedded S3 server, through a daemon of its own."""
    try:
        from tiercache._cli.demo.training import run
    except ModuleNotFoundError as error:
        raise ConfigError(f"the demo needs {error.name}: pip install 'tiercache[torch]'") from None
    run(epochs)


def main() -> None:
    logging.basicConfig(format="%(message)s")
    try:
        with stages.working_as("command"):
            sys.exit(cli.main(prog_name="tiercache", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(130)
    except TiercacheError as error:
        click.echo(f"tiercache: {error}", err=True)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
