"""The daemon that a client starts. It detaches, and answers on stdout with nothing, or why it failed."""

import logging
import logging.handlers
import os
import sys

from tiercache._base.settings import load_settings
from tiercache._base.units import KIB
from tiercache._daemon import protocol
from tiercache._daemon.daemon import serve
from tiercache._daemon.home import TakenError, prepare_directory
from tiercache.errors import TiercacheError

_LOG_BYTES = 128 * KIB


def _hang_up() -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)


def main() -> None:
    try:
        settings = load_settings()
        prepare_directory(settings.dir)
        logging.raiseExceptions = False  # a full disk must not turn each message into another
        handler = logging.handlers.RotatingFileHandler(settings.dir / "daemon.log", "a", _LOG_BYTES, 1, delay=True)
        logging.basicConfig(handlers=[handler], level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
        serve(settings, leaves_when_idle=True, on_ready=_hang_up)
    except TakenError:
        pass
    except TiercacheError as error:
        sys.stdout.buffer.write(protocol.frame(protocol.failure(error)))
    except Exception:
        logging.exception("the daemon failed")
        raise


if __name__ == "__main__":
    main()
