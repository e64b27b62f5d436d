"""How good the trained model is: its held-out loss, its experts' load and a sample."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from purescale.cli.job import Job
from purescale.models import Text
from purescale.schedules.chart import printable

HELD_OUT_BATCHES = 8
SAMPLE_BYTES = 200
TEMPERATURE = 0.7


@torch.no_grad()
def show_quality(apply: Callable[..., Any], weights: Mapping[str, Tensor], text: Text, job: Job) -> None:
    """Print the held-out loss, the experts' load and a sample, from whole weights on one rank."""
    device = next(iter(weights.values())).device

    def predict(tokens: Tensor) -> tuple[Any, ...]:
        output = apply(weights, tokens.to(device))
        return output if job.experts else (output,)

    held_out = text.held_out_batch(HELD_OUT_BATCHES * job.batch)
    rows = -(-job.batch * job.pipe_devices // (job.ranks * job.microbatches))
    total, loads = 0.0, []
    for inputs, targets in zip(held_out["input"].split(rows), held_out["target"].split(rows), strict=True):
        logits, *usage = predict(inputs)
        total += F.cross_entropy(logits.flatten(0, 1), targets.flatten().to(device), reduction="sum").item()
        loads += [load for _, load, _ in usage]
    print(f"Held-out loss: {total / held_out['target'].numel():.3f} nats a byte")
    if loads:
        load = torch.stack(loads).sum(0)
        print("Expert load:", " ".join(f"{share:.0%}" for share in (load / load.sum()).tolist()))
    sample = _generate(lambda tokens: predict(tokens)[0], held_out["input"][0].tolist(), job.seed)
    print("Sample:", *map(printable, sample.expandtabs().split("\n")), sep="\n", flush=True)


def _generate(logits_of: Callable[[Tensor], Tensor], prompt: list[int], seed: int) -> str:
    tokens, generator = list(prompt), torch.Generator().manual_seed(seed)
    for _ in range(SAMPLE_BYTES):
        logits = logits_of(torch.tensor([tokens[-len(prompt) :]]))[0, -1].cpu()
        # Gumbel-max, which unlike multinomial takes the NaN of a run that has diverged.
        noise = torch.empty_like(logits).exponential_(generator=generator).log()
        tokens.append(int((logits / TEMPERATURE - noise).argmax()))
    return bytes(tokens[len(prompt) :]).decode(errors="replace")
