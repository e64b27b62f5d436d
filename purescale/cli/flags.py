"""Reading the values of flags, and printing that no terminal's encoding can fail."""

import io
import math
import sys
from argparse import ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from purescale.files import Censored, local_path

Number = TypeVar("Number", int, float)


def _number(kind: type[Number], low: float, high: float, wanted: str) -> Callable[[str], Number]:
    def read(text: str) -> Number:
        with suppress(ValueError):
            if low <= kind(text) < high:
                return kind(text)
        raise ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return read


count = _number(int, 1, math.inf, "a whole number from 1")
index = _number(int, 0, 2**63, "a whole number from 0 to 2^63 - 1")
positive = _number(float, math.ulp(0), math.inf, "a positive number")
gigabytes = _number(float, 1e-9, 1e9, "a number from 1e-9 to 1e9")


def path(text: str, suffixes: tuple[str, ...] = ()) -> Path:
    """The shell leaves the `~` of `--flag=~/folder` alone."""
    try:
        file = local_path(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
    if suffixes and file.suffix.lower() not in suffixes:
        raise ArgumentTypeError(f"needs a file that ends in {' or '.join(suffixes)}, not {file}")
    return file


def location(text: str) -> Path | str:
    """A folder, or a URL that prints without its secrets."""
    return text if isinstance(text, Censored) else path(text)


def times(text: str) -> float | list[float]:
    """One time, or one for each stage."""
    try:
        values = [float(part) for part in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"give a number, or one for each stage as in 2,2,3.5, not {text!r}") from None
    return values[0] if len(values) == 1 else values


def print_in_any_encoding() -> None:
    """Spell out what standard output cannot encode, as standard error does."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
