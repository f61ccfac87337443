"""The daemon that a client starts. It detaches, and answers on stdout with nothing, or why it failed."""

import logging
import os
import sys

from tiercache._base import logs
from tiercache._base.directories import prepare_directory
from tiercache._base.settings import load_settings
from tiercache._daemon.daemon import serve
from tiercache._daemon.home import TakenError
from tiercache._protocol import framing, replies
from tiercache.errors import TiercacheError


def _hang_up() -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)


def main() -> None:
    try:
        settings = load_settings()
        prepare_directory(settings.dir)
        logs.configure(settings, to_file=True)
        serve(settings, leaves_when_idle=True, on_ready=_hang_up)
    except TakenError:
        pass
    except TiercacheError as error:
        sys.stdout.buffer.write(framing.frame(replies.failure(error)))
    except Exception:
        logging.exception("the daemon failed")
        raise


if __name__ == "__main__":
    main()
