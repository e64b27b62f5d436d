"""The `purescale` command. Each command imports torch only when it runs.

It is built on argparse, since importing typer takes longer than `purescale schedule` does.
"""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import NoReturn

from purescale.cli import export, job, plan, schedule
from purescale.cli.flags import print_in_any_encoding
from purescale.files import without_secret


def _train(flags: Namespace) -> None:
    """Train a byte-level language model on several ranks."""
    checked = job.job_of(flags)
    from purescale.cli.train import start

    start(checked)


# For each command: what declares its flags, and what runs it.
COMMANDS = {
    "train": (job.add_flags, _train),
    "plan": (plan.add_flags, plan.plan),
    "schedule": (schedule.add_flags, schedule.schedule),
    "export": (export.add_export_flags, export.export),
    "list": (export.add_list_flags, export.list_contents),
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see `{self.prog} --help`")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and report bad input in one line."""
    print_in_any_encoding()
    parser = _Parser(prog="purescale", description="Train one PyTorch model on many devices.")
    parser.set_defaults(run=lambda _: parser.print_help())
    commands = parser.add_subparsers(title="commands")
    for name, (add_flags, run) in COMMANDS.items():
        # An abbreviation that works today would break when a flag is added.
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__, allow_abbrev=False)
        add_flags(command)
        command.set_defaults(run=run)
    try:
        words = sys.argv[1:] if arguments is None else arguments
        # argparse repeats a bad argument, password and all.
        words = [x for word in words for x in word.split("=", word.startswith("--") and "://" in word)]
        flags = parser.parse_args(list(map(without_secret, words)))
        vars(flags).pop("run")(flags)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `purescale list run | head`. Python would flush again as it ends.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
