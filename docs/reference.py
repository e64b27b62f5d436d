"""Write docs/api.md from the docstrings: `make reference`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import purescale as ps
from purescale.comm import Handle
from purescale.hub.weight_files import WeightFiles

PAGE = Path(__file__).with_name("api.md")
PACKAGES = ("optim", "schedules", "pipelining", "spmd", "moe", "checkpoint", "planning", "models", "testing")
# Users get these from calls, so their constructors are internal.
UNNAMED = (Handle, WeightFiles)
RETURNED = (*UNNAMED, ps.Apply, ps.Backend, ps.Sharded, ps.models.Text, ps.pipelining.Pipeline)
INTERNAL = ("ps.Params.structure", "WeightFiles.check", "WeightFiles.__call__")
Attribute = property | cached_property
INTRODUCTION = """\
# API reference

Everything public, from the docstrings. What is not here is internal, and may change.
"""
SECTION = re.compile(r"^(Args|Attributes|Raises|Returns):\n((?: {4}.*\n?)+)", re.MULTILINE)
EXAMPLE = re.compile(r"^Example:\n((?: {4}.*\n|\n(?= {4}))+)", re.MULTILINE)


def public() -> Iterator[tuple[str, Any]]:
    """Each public name, once, followed by a class's own documented members."""
    names = {f"ps.{name}": getattr(ps, name) for name in ps.__all__}
    for package in PACKAGES:
        module = getattr(ps, package)
        fresh = [name for name in module.__all__ if names.get(f"ps.{name}") is not getattr(module, name)]
        names |= {f"ps.{package}.{name}": getattr(module, name) for name in sorted(fresh)}
    names |= {cls.__name__: cls for cls in UNNAMED}
    for name, value in names.items():
        yield name, value
        for member, inner in vars(value).items() if inspect.isclass(value) else ():
            is_code = inspect.isfunction(inner) or isinstance(inner, Attribute | classmethod | staticmethod)
            is_public = (member == "__call__" or member[0] != "_") and f"{name}.{member}" not in INTERNAL
            if is_code and is_public and inner.__doc__:
                yield f"{name}.{member}", getattr(value, member)


def signature(value: Any) -> str:
    """The arguments and their defaults, without the types. Empty for what users do not call."""
    if not callable(value) or value in (*RETURNED, ps.CollectiveError):
        return ""
    arguments = [a for a in inspect.signature(value).parameters.values() if a.name != "self"]
    text = str(inspect.Signature([a.replace(annotation=a.empty) for a in arguments]))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def _as_list(section: re.Match[str]) -> str:
    items = re.split(r"\n {4}(?=\S)", "\n" + section[2])[1:]
    lines = [re.sub(r"^([\w*]+):", r"`\1`:", " ".join(item.split())) for item in items]
    return f"{section[1]}:\n\n" + "".join(f"- {line}\n" for line in lines)


def _as_code(example: re.Match[str]) -> str:
    return f"```pycon\n{textwrap.dedent(example[1])}```\n"


def render() -> str:
    parts = [INTRODUCTION]
    for name, value in public():
        is_member = any(part[0].isupper() for part in name.split(".")[:-1])
        parts.append(f"{'###' if is_member else '##'} `{name}`\n")
        if arguments := signature(value):
            parts.append(f"```py\n{name.rpartition('.')[2]}{arguments}\n```\n")
        if callable(value) or isinstance(value, Attribute):
            parts.append(EXAMPLE.sub(_as_code, SECTION.sub(_as_list, f"{inspect.getdoc(value)}\n")))
        else:
            parts.append(f"`{value!r}`\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render())
