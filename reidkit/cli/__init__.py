"""The command line."""

import gc
import importlib
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout

from reidkit.cli import commands
from reidkit.cli.parser import parse
from reidkit.errors import UsageError
from reidkit.registry import plugin_files
from reidkit.utils.progress import console, is_main_process


class Terminated(KeyboardInterrupt):
    """A scheduler's SIGTERM, which stops a command as Ctrl-C does."""


def main(arguments: Sequence[str] | None = None) -> int:
    args = parse(arguments)
    with ExitStack() as stack:
        _take_over_process(stack)
        try:
            _import_torch()
            with plugin_files(args.plugin):
                args.command(args)
        except BrokenPipeError:
            # The reader, such as `head`, has what it wanted. Python would complain again as it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except (UsageError, OSError) as error:
            print(f"reidkit: error: {error}", file=sys.stderr)
            return 2
        except KeyboardInterrupt as stop:
            advice = " Add --resume to continue from the last finished epoch." if args.command is commands.train else ""
            print(f"reidkit: interrupted.{advice}", file=sys.stderr)
            return 128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT)
    return 0


def _import_torch() -> None:
    """Its objects last as long as the process, and searching them for garbage takes a third of a short command."""
    if "torch" in sys.modules:
        return
    gc.disable()
    try:
        importlib.import_module("torch")
        gc.freeze()
    finally:
        gc.enable()


def _take_over_process(stack: ExitStack) -> None:
    def terminate(*_: object) -> None:
        raise Terminated

    handler = _ConsoleHandler() if is_main_process() else logging.NullHandler()
    logging.getLogger().addHandler(handler)
    logging.getLogger("reidkit").setLevel(logging.INFO)
    stack.callback(logging.getLogger().removeHandler, handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows cannot carry every script, and a file name must not stop a command.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not is_main_process():
        stack.enter_context(redirect_stdout(io.StringIO()))
    if threading.current_thread() is threading.main_thread():
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, terminate))


class _ConsoleHandler(logging.Handler):
    """Prints above the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            console().print(f"warning: {record.getMessage()}", style="yellow")
        elif record.name.startswith("reidkit"):
            console().print(record.getMessage())
