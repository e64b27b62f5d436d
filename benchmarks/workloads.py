"""The models, data and optimizers that the benchmarks share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness.definition import Preload
from purescale.models import language_model, read_text

Batch: TypeAlias = dict[str, Tensor]
VOCABULARY = 10_000


@dataclass(frozen=True)
class Workload:
    """A training job that every contender does in its own way.

    Attributes:
        model: Builds the module. Use `build`, which seeds it.
        batch: The global batch `{"input", "target"}` of so many rows at a step: `batch(rows, step)`.
        rows: Rows for each rank.
        items_per_row: Words or images.
        units: A regex for the modules that are sharded, offloaded or recomputed one by one.
        optimizer: The name of a class of torch.optim, which takes `settings`.
        clip_value: The limit on each element of the gradient.
        preload: Libraries whose import, and functions whose call, does not count as memory.
    """

    description: str
    model: Callable[[], nn.Module]
    batch: Callable[[int, int], Batch]
    rows: int
    items_per_row: int
    units: str
    unit: str = "words"
    optimizer: str = "AdamW"
    settings: Mapping[str, Any] = field(default_factory=lambda: {"lr": 1e-3})
    clip_value: float | None = None
    preload: tuple[Preload, ...] = ()

    def build(self) -> nn.Module:
        """The module, with the same weights each time."""
        torch.manual_seed(0)
        return self.model()

    def rows_of(self, rank: int, ranks: int, step: int) -> Batch:
        """One rank's own rows of a step's global batch."""
        return {key: x.chunk(ranks)[rank] for key, x in self.batch(self.rows * ranks, step).items()}


def tokens_of(batch: Batch) -> Tensor:
    return batch["input"]


def mean_loss(output: Any, batch: Batch) -> Tensor:
    """Cross-entropy of logits, or of a Hugging Face output that holds them."""
    logits = output if isinstance(output, Tensor) else output.logits
    return F.cross_entropy(logits.flatten(0, -2).float(), batch["target"].flatten())


def language(
    width: int, *, layers: int = 10, rows: int = 8, length: int = 32, data: Path | None = None
) -> Workload:
    """The reference model under AdamW, on a file's bytes or on synthetic tokens."""
    return Workload(
        description=f"The reference model at width {width}, {rows} x {length} tokens a rank",
        model=partial(language_model, vocabulary=VOCABULARY, width=width, layers=layers),
        batch=tokens(length, data),
        rows=rows,
        items_per_row=length,
        units=r"embedding|blocks\.\d+|head",
    )


def tokens(length: int, data: Path | None = None) -> Callable[[int, int], Batch]:
    """Batches of a file's bytes, or of synthetic tokens."""
    if data is not None:
        text = read_text(data, length=length)
        return lambda rows, step: text.batch(rows, seed=0, step=step)

    def synthetic(rows: int, step: int) -> Batch:
        # Zipf's law leaves something to learn, so a contender that fails to train shows in the loss.
        ranks = VOCABULARY ** np.random.default_rng(step).random((rows, length + 1))
        drawn = torch.from_numpy(ranks).long() - 1
        return {"input": drawn[:, :-1].contiguous(), "target": drawn[:, 1:].contiguous()}

    return synthetic


def labelled_noise(shape: tuple[int, ...], classes: int) -> Callable[[int, int], Batch]:
    """Batches of noise whose mean tells its class."""

    def batch(rows: int, step: int) -> Batch:
        generator = torch.Generator().manual_seed(step)
        target = torch.randint(classes, (rows,), generator=generator)
        noise = torch.randn(rows, *shape, generator=generator)
        return {"input": noise + (target / classes).view(-1, *(1 for _ in shape)), "target": target}

    return batch


def fairscale_language(width: int, *, data: Path | None = None) -> Workload:
    """The reference model as FairScale trains it."""
    workload = language(width, data=data)
    description = f"{workload.description}, gradients clipped at 0.05"
    return replace(workload, description=description, optimizer="Adam", clip_value=0.05)


def linear_stack(width: int) -> Workload:
    """The model of FairScale's second offload benchmark."""

    def model() -> nn.Module:
        inner = (nn.Linear(width, width) for _ in range(100))
        return nn.Sequential(nn.Linear(100, width), *inner, nn.Linear(width, 5))

    return Workload(
        description=f"A stack of 100 Linear({width}, {width}), 8 rows",
        model=model,
        batch=labelled_noise((100,), classes=5),
        rows=8,
        items_per_row=1,
        units=r"\d+",
        unit="rows",
        optimizer="SGD",
    )


def resnet101(rows: int) -> Workload:
    """FairScale's OSS benchmark, on noise in the shape of its MNIST pictures."""

    def model() -> nn.Module:
        from transformers import ResNetConfig, ResNetForImageClassification

        return ResNetForImageClassification(ResNetConfig(depths=[3, 4, 23, 3], num_labels=1000))

    return Workload(
        description=f"ResNet-101, {rows} images of 28 x 28 a rank",
        model=model,
        batch=labelled_noise((3, 28, 28), classes=10),
        rows=rows,
        items_per_row=1,
        units=r"resnet\.encoder\.stages\.\d+\.layers\.\d+",
        unit="images",
        optimizer="RMSprop",
        settings={"lr": 1e-4, "momentum": 0.9},
        preload=("transformers.models.resnet.modeling_resnet",),
    )


def llama(
    width: int, *, layers: int = 6, rows: int = 8, length: int = 32, parts: int = 1, data: Path | None = None
) -> Workload:
    """Hugging Face's Llama as it is, with heads of 64 and a feed-forward layer of about 8/3 of the width.

    With `parts`, it has one such part of the heads, the feed-forward layer and the vocabulary.
    """

    def model() -> nn.Module:
        from transformers import LlamaConfig, LlamaForCausalLM

        config = LlamaConfig(
            vocab_size=VOCABULARY // parts,
            hidden_size=width,
            intermediate_size=43 * width // 16 // parts,
            num_hidden_layers=layers,
            num_attention_heads=max(1, width // 64 // parts),
            head_dim=min(width, 64),
            max_position_embeddings=max(length, 2048),
            use_cache=False,
        )
        return LlamaForCausalLM(config)

    return Workload(
        description=f"Hugging Face's Llama at width {width} with {layers} layers, "
        f"{rows} x {length} tokens a rank",
        model=model,
        batch=tokens(length, data),
        rows=rows,
        items_per_row=length,
        units=r"model\.embed_tokens|model\.layers\.\d+|lm_head",
        preload=("transformers.models.llama.modeling_llama",),
    )


def distilgpt2(*, data: Path | None = None) -> Workload:
    """Fine-tuning of the hub's distilgpt2, with its tied head and without dropout."""

    def model() -> nn.Module:
        from transformers import GPT2LMHeadModel, logging

        logging.disable_progress_bar()
        return GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", use_cache=False).eval()

    return Workload(
        description="distilgpt2, 8 x 32 tokens a rank",
        model=model,
        batch=tokens(32, data),
        rows=8,
        items_per_row=32,
        units=r"transformer\.h\.\d+",
        settings={"lr": 1e-4},
        preload=("transformers.models.gpt2.modeling_gpt2",),
    )
