"""`purescale export` and `purescale list`: what a checkpoint holds, as a model's files or as a table."""

import json
import reprlib
from argparse import ArgumentParser, Namespace
from typing import Any

from purescale.cli.flags import gigabytes, index, path
from purescale.schedules.chart import printable


def _add_source(parser: ArgumentParser) -> None:
    parser.add_argument("directory", help="the folder or URL of checkpoints, or of one step")
    parser.add_argument("--step", type=index, metavar="N", help="by default the newest")


def add_export_flags(parser: ArgumentParser) -> None:
    _add_source(parser)
    flag = parser.add_argument
    flag("out", help="the folder or URL to write the model to")
    flag(
        "--part",
        action="append",
        dest="parts",
        help="a saved entry; may repeat (default: params or model, buffers)",
    )
    flag("--exclude", metavar="REGEX", help="tensors to leave out")
    flag("--dtype", choices=("float32", "bfloat16", "float16"), help="round the parameters to this type")
    flag("--config", type=path, metavar="FILE", help="a JSON file to write as config.json")
    flag("--max-file-gb", type=gigabytes, default=50, metavar="GB", help="cut a larger model up (default 50)")


def export(flags: Namespace) -> None:
    """Write a checkpoint's weights as safetensors files for load_state_dict and from_pretrained."""
    import torch

    from purescale import checkpoint

    flags.dtype = flags.dtype and getattr(torch, flags.dtype)
    flags.max_file_bytes = round(vars(flags).pop("max_file_gb") * 1e9)
    print(*checkpoint.export(**vars(flags)), sep="\n")


def add_list_flags(parser: ArgumentParser) -> None:
    _add_source(parser)
    parser.add_argument("--json", action="store_true", help="print the same as JSON")


def list_contents(flags: Namespace) -> None:
    """List a folder's steps, and what one of them holds."""
    from purescale.checkpoint.contents import contents_of
    from purescale.checkpoint.formats.dcp_files import DcpReader
    from purescale.checkpoint.steps import read_step

    held, step, steps = read_step(flags.directory, None, flags.step, contents_of, DcpReader)
    if flags.json:
        described = {name: _as_json(value) for name, value in held.items()}
        print(json.dumps({"steps": steps, "step": step, "contents": described}))
        return
    print(f"steps: {', '.join(map(str, steps))}\nstep {step} holds:")
    names = list(map(printable, held))  # They come from a file, and must not steer the terminal.
    width = max(map(len, names), default=0)
    for name, value in zip(names, held.values(), strict=True):
        print(f"  {name:{width}}  {_as_text(value)}")


def _as_json(value: Any) -> dict[str, Any]:
    from torch import Tensor

    from purescale.checkpoint.manifest import encode_copy
    from purescale.trees.dtypes import name_of

    if isinstance(value, list):
        return {"by_rank": [_as_json(copy) for copy in value]}
    if isinstance(value, Tensor):
        return {"dtype": name_of(value.dtype), "shape": list(value.shape)}
    return encode_copy(value)


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return f"{_as_text(value[0])} on rank 0; differs among {len(value)} ranks"
    described = _as_json(value)
    return f"{described['dtype']} {described['shape']}" if "dtype" in described else reprlib.repr(value)
