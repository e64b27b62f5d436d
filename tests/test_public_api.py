"""What is public is kept for good, so it changes only on purpose."""

import ast
import inspect
import re
import runpy
from argparse import ArgumentParser
from pathlib import Path

import purescale as ps
from purescale.cli import COMMANDS

ROOT = Path(__file__).parent.parent
reference = runpy.run_path(str(ROOT / "docs" / "reference.py"))


def public_lines():
    lines = []
    for name, value in reference["public"]():
        lines.append(name + reference["signature"](value))
        if isinstance(value, type) and not issubclass(value, tuple):  # A tuple's fields are in its signature.
            attributes = inspect.getdoc(value).partition("Attributes:")[2]
            lines += [f"{name}.{word}" for word in re.findall(r"^ {4}(\w+):", attributes, re.MULTILINE)]
    for name, (add_flags, _) in sorted(COMMANDS.items()):
        add_flags(parser := ArgumentParser(add_help=False))
        lines += [
            f"purescale {name} {flag}" for a in parser._actions for flag in a.option_strings or [a.dest]
        ]
    return lines


def test_names_signatures_and_flags_are_as_pinned():
    assert public_lines() == (ROOT / "tests" / "public_api.txt").read_text().splitlines()


def test_the_reference_is_current():
    assert reference["PAGE"].read_text() == reference["render"](), "run `make reference`"


def test_type_checkers_see_the_same_names():
    stub = ast.parse((ROOT / "purescale" / "__init__.pyi").read_text())
    assert {name.asname for line in stub.body for name in line.names} == set(dir(ps))
