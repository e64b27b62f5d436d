"""Quantised weights. bitsandbytes' 4-bit layers work, as QLoRA needs; other kinds are refused by name."""

from collections.abc import Iterator
from functools import partial

from torch import nn

from purescale.modules.cloner import Clone, Transform
from purescale.modules.naming import named_modules

_PACKAGES = ("bitsandbytes", "optimum", "torchao")
_REPACKS = "support_avx512bf16_for_cpu"


def transforms_for(module: nn.Module) -> Iterator[Transform]:
    found = [
        (name, type(x).__name__)
        for name, x in module.named_parameters()
        if type(x).__module__.startswith(_PACKAGES) and type(x).__name__ != "Params4bit"
    ]
    for path, part in module.named_modules():
        if (method := vars(part).get("quantization_method")) and method != "bitsandbytes":
            found.append((path or type(part).__name__, getattr(method, "value", method)))
    if found:
        raise ValueError(
            f"{found[0][0]!r} is quantised ({found[0][1]}), and would be wrong once sharded or cast. "
            "Load the model unquantised, or in 4 bits with BitsAndBytesConfig(load_in_4bit=True)"
        )
    if layers := [
        number for number, part in enumerate(named_modules(module).values()) if vars(part).get(_REPACKS)
    ]:
        yield partial(_keep_packing, layers)


def _keep_packing(layers: list[int], clone: Clone) -> None:
    """In evaluation on some CPUs, a layer would repack its weight, and the scales that all clones share."""
    for number in layers:
        vars(clone.modules[number])[_REPACKS] = False
