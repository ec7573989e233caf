"""The command line."""

import logging
import sys
from collections.abc import Sequence

from reidkit.cli import commands
from reidkit.cli.parser import parse
from reidkit.errors import UsageError


def main(arguments: Sequence[str] | None = None) -> int:
    args, handler = parse(arguments), _ConsoleHandler()
    logging.getLogger().addHandler(handler)
    logging.getLogger("reidkit").setLevel(logging.INFO)
    try:
        args.command(args)
    except (UsageError, OSError) as error:
        print(f"reidkit: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        advice = " Add --resume to continue from the last finished epoch." if args.command is commands.train else ""
        print(f"reidkit: interrupted.{advice}", file=sys.stderr)
        return 130
    finally:
        logging.getLogger().removeHandler(handler)
    return 0


class _ConsoleHandler(logging.Handler):
    """Prints above the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        from reidkit.progress import console

        if record.levelno >= logging.WARNING:
            console().print(f"warning: {record.getMessage()}", style="yellow")
        elif record.name.startswith("reidkit"):
            console().print(record.getMessage())
