"""The entry point, and the mapping from outcomes to exit codes."""

import gc
import logging
import os
import signal
import sys
import traceback
from typing import Any

import click

from isologit.cli import options
from isologit.cli.convert import convert
from isologit.cli.export import export
from isologit.cli.run import bench, generate, inspect, verify
from isologit.errors import InputError
from isologit.parity.report import ParityError
from isologit.terminal import one_line, printable

PARITY_FAILED, BAD_INPUT, OUR_FAULT, INTERRUPTED, PIPE_CLOSED = 1, 2, 3, 130, 141


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click would exit 1, which here means a mismatch
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for Python's last flush
            ctx.exit(PIPE_CLOSED)


@click.group(
    cls=_Commands,
    commands=[convert, export, verify, generate, inspect, bench],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="isologit")
def isologit() -> None:
    """Convert and export language models, and prove that their logits did not change.

    Exit status: 0 passed, 1 parity failed, 2 bad input or usage, 3 a fault of ours.
    """


def run(arguments: list[str] | None = None, owns_process: bool = False) -> int:
    try:
        return isologit.main(arguments, "isologit", standalone_mode=False, obj=owns_process) or 0
    except click.ClickException as error:
        error.show()
        return BAD_INPUT
    except ParityError as error:
        options.show_report(error.report)
        click.echo("Nothing was written.", err=True)
        return PARITY_FAILED
    except (InputError, PermissionError) as error:
        step = "" if isinstance(error, InputError) else ". Check its permissions."
        click.echo(one_line(f"Error: {error}{step}"), err=True)
        return BAD_INPUT
    except click.Abort:
        return INTERRUPTED
    except Exception:
        click.echo(printable(traceback.format_exc()), err=True)
        click.echo("This is a fault in isologit. Please report it, with the text above.", err=True)
        return OUR_FAULT


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("Note: %(message)s"))
    logging.getLogger("isologit").addHandler(handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a cancelled job also clears up
    gc.set_threshold(200_000)  # importing torch otherwise spends a quarter of its time in collections
    try:
        sys.exit(run(owns_process=True))
    finally:
        gc.freeze()  # and unloading it as long again
