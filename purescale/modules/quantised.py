"""Quantised weights. bitsandbytes' 4-bit layers work, as QLoRA needs; other kinds are refused by name."""

from collections.abc import Iterator

from torch import nn

from purescale.modules.cloner import SetAttributes, Transform

_PACKAGES = ("bitsandbytes", "optimum", "torchao")
_REPACKS = "support_avx512bf16_for_cpu"


def transforms_for(module: nn.Module, parts: list[nn.Module]) -> Iterator[Transform]:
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
    # In evaluation on some CPUs, a layer would repack its weight, and the scales that all clones share.
    if layers := [number for number, part in enumerate(parts) if vars(part).get(_REPACKS)]:
        yield SetAttributes({(number, _REPACKS): False for number in layers})
