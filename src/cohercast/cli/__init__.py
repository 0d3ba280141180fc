"""The `cohercast` command: argument parsing and printing."""

import atexit
import gc
import sys

from cohercast._tables import optional

MISTAKE = 2  # exit status; 1 is a failed comparison
INTERRUPTED, PIPE_CLOSED = 130, 141  # as a shell reports those signals


def main(arguments: list[str] | None = None) -> int:
    """A user's mistake is one line on standard error."""
    if arguments is None:  # the process is ours, and looking for cycles among its modules took a third of a small job
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    try:
        click = optional("click", "cli")
        from cohercast.cli.commands import cli

        try:
            remarks: list[str] = []  # held back, so that a mistake stays one line
            status = int(cli.main(arguments, "cohercast", standalone_mode=False, obj=remarks) or 0)
            for remark in remarks if not status else ():
                print("cohercast:", remark, file=sys.stderr)
            return status
        except click.ClickException as error:
            raise ValueError(error.format_message()) from None
        except click.Abort:
            return INTERRUPTED
    except KeyboardInterrupt:
        return INTERRUPTED
    except (ValueError, TypeError, OSError, ModuleNotFoundError, MemoryError) as error:
        print("cohercast:", " ".join(str(error).split()) or "out of memory", file=sys.stderr)
        return MISTAKE
