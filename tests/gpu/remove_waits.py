"""Removes each wait and keep-alive of the GPU path in turn, and fails if no test notices: `make waits`.

Arguments choose the lines by a part of their file's path or their text.
"""

import ast
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
WAITS = {
    "wait",
    "arrive",
    "wait_stream",
    "wait_event",
    "record_stream",
    "synchronize",
    "synchronise",
    "_wait",
}
# Files whose waits are all between hosts, which the CPU tests hold.
HOSTS_ONLY = [
    "shared_memory/",
    "checkpoint/",
    "dry.py",
    "gloo.py",
    "network.py",
    "processes.py",
    "ordering.py",
]
BETWEEN_HOSTS = [
    "(vote",
    "vote.start(",
    *(f'label="{label}' for label in ("object", "group counts", "key")),
]
# A lazy table that hears of no read is replaced, and its weights are then waited for before the call.
COVERED = ["table.arrive(", "self.arrive("]
HOST_FUNCTIONS = {"transports/nccl.py": "_made", "pipelining/p2p.py": "listen"}
KEEP_ALIVES = [
    ("trees/devices.py", "torch.empty_like(x, pin_memory=True).copy_(x)", "x"),
    ("zero/all_gather.py", "Handle(start().wait, buffer.device)", "start()"),
]
QUICKEST_FIRST = [
    f"tests/gpu/test_{name}.py" for name in ("steady", "offload", "streams", "second_model", "syncs", "law")
]


def nodes_outside(tree, function):
    for node in ast.iter_child_nodes(tree):
        if not (isinstance(node, ast.FunctionDef) and node.name == function):
            yield node
            yield from nodes_outside(node, function)


def removals():
    """A place, its text, and its file's source without it."""
    for path in sorted(ROOT.glob("purescale/**/*.py")):
        name, source = path.relative_to(ROOT), path.read_text()
        if any(part in str(name) for part in HOSTS_ONLY):
            continue
        for node in nodes_outside(ast.parse(source), HOST_FUNCTIONS.get("/".join(name.parts[-2:]))):
            function = (
                node.value.func if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else None
            )
            if getattr(function, "attr", getattr(function, "id", None)) in WAITS:
                # What is waited for is still started, or taken from its queue.
                kept = [*node.value.args, *([function.value] if isinstance(function, ast.Attribute) else [])]
                lines = source.splitlines()
                lines[node.lineno - 1 : node.end_lineno] = [
                    " " * node.col_offset + ast.unparse(ast.Tuple(kept))
                ]
                if not any(
                    label in (text := ast.get_source_segment(source, node))
                    for label in BETWEEN_HOSTS + COVERED
                ):
                    yield name, f"{name}:{node.lineno} {text}", "\n".join(lines)
    for name, text, without in KEEP_ALIVES:
        source = (ROOT / (name := Path("purescale", name))).read_text()
        assert text in source, text
        yield name, f"{name} {text}", source.replace(text, without)


def first_failure(copy):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-m",
        "gpu and not exhaustive",
        "-xq",
        "--tb=no",
        "--timeout=90",
        *QUICKEST_FIRST,
    ]
    paths = os.pathsep.join([str(copy), os.environ["PYTHONPATH"]])
    ended = subprocess.run(
        command, cwd=copy, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True
    )
    failures = [line.split()[1] for line in ended.stdout.splitlines() if line.startswith("FAILED")]
    return failures[0] if failures else ended.returncode


def main(chosen):
    unnoticed = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build"))
        if failure := first_failure(copy):
            return f"With nothing removed, the tests fail: {failure}"
        for name, place, source in list(removals()):
            if not chosen or any(part in place for part in chosen):
                original = (copy / name).read_text()
                (copy / name).write_text(source)
                failure = first_failure(copy)
                (copy / name).write_text(original)
                unnoticed += not failure
                print(f"{place}\n    {failure or 'NO TEST FAILS'}", flush=True)
    return unnoticed > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
