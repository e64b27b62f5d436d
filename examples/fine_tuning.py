"""What sft.py and dpo.py share: options, reading data, loading the model, and the loop."""

import argparse
import functools
import json
import math
import os
import sys
import time
from pathlib import Path

import datasets
import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GradientCheckpointingLayer

import purescale as ps

IGNORED = -100
READERS = {
    ".jsonl": datasets.Dataset.from_json,
    ".json": datasets.Dataset.from_json,
    ".parquet": datasets.Dataset.from_parquet,
}


def mesh_axes(text):
    return {axis: int(size) for axis, size in (part.split("=") for part in text.split(","))}


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_parser(description, out, lr):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("model", help="a name on the hub, or a folder")
    add("data", type=Path, help=f"a file: {', '.join(READERS)}")
    add("--out", type=Path, default=out, help="for checkpoints and the result (%(default)s)")
    add("--mesh", type=mesh_axes, default="data=1", help="the ranks, such as data=4 or data=2,tensor=4")
    add("--zero", type=int, default=3, choices=range(4), help="the ZeRO level (%(default)s)")
    add("--lora", type=positive, metavar="RANK", help="train only LoRA adapters, on every linear layer")
    add("--steps", type=positive, default=100, help="(%(default)s)")
    add("--batch", type=positive, default=8, help="rows in a step, over all ranks (%(default)s)")
    add("--microbatches", type=positive, default=1, help="for each rank (%(default)s)")
    add("--length", type=positive, default=1024, help="rows are cut to so many tokens (%(default)s)")
    add("--lr", type=float, help=f"it falls linearly to 0 ({lr:g}, or ten times that with --lora)")
    add("--held-out", type=int, default=32, help="rows to evaluate on; at most a fifth (%(default)s)")
    add("--save-every", type=positive, default=50, help="steps between evaluations and saves (%(default)s)")
    add("--bf16", action="store_true", help="compute in bfloat16")
    add("--remat", action="store_true", help="recompute each block in backward, to save memory")
    add("--seed", type=int, default=0)
    parser.set_defaults(full_lr=lr, script=parser.prog)
    return parser


def tokens_of(tokenizer, value, *, is_prompt=False):
    """Of a text, or of messages in the model's own chat template."""
    if isinstance(value, str):
        end = "" if is_prompt else tokenizer.eos_token or ""
        return tokenizer(value.removesuffix(end) + end).input_ids
    if not value or not isinstance(value, list):
        raise ValueError(f"{value!r:.60} is neither a text nor a list of messages")
    for message in value:
        if not is_message(message):
            raise ValueError(f'the message {message!r:.60} needs a "role" and a "content"')
    if not tokenizer.chat_template:
        raise ValueError(
            f"it holds messages, but {tokenizer.name_or_path} has no chat template. "
            "Use the model's instruct variant, or plain text"
        )
    return tokenizer.apply_chat_template(value, add_generation_prompt=is_prompt, return_dict=False)


def is_message(value):
    return isinstance(value, dict) and value.get("role") and (value.get("content") or value.get("tool_calls"))


def name_broken_line(path):
    with path.open("rb") as file:
        for number, line in enumerate(file if path.suffix.lower() == ".jsonl" else (), start=1):
            try:
                json.loads(line.strip() or "{}")
            except ValueError as error:
                raise ValueError(f"line {number} is not JSON: {getattr(error, 'msg', error)}") from None


def read_data(options, tokenizer, encode):
    """`encode(tokenizer, row)` gives lists of tokens by name. Those of labels have names that end so."""

    def encode_row(row, index):
        try:
            fields = encode(tokenizer, {name: value for name, value in row.items() if value is not None})
        except ValueError as error:
            raise ValueError(f"row {index + 1}: {error}") from None
        return {name: tokens[: options.length] for name, tokens in fields.items()}

    def has_labels(row):
        return all(set(tokens[1:]) - {IGNORED} for name, tokens in row.items() if name.endswith("labels"))

    if options.data.suffix.lower() not in READERS:
        raise ValueError(f"its name must end in one of {', '.join(READERS)}")
    if not options.data.stat().st_size:
        raise ValueError("it is empty")
    try:
        rows = READERS[options.data.suffix.lower()](str(options.data))
    except (ValueError, datasets.exceptions.DatasetsError):
        name_broken_line(options.data)
        raise
    data = rows.map(encode_row, with_indices=True, remove_columns=rows.column_names).filter(has_labels)
    if not data:
        raise ValueError(f"no row has anything to learn in its first {options.length} tokens")
    if len(data) < len(rows):
        print(f"{len(rows) - len(data)} rows have nothing to learn in their first {options.length} tokens")
    return data.shuffle(options.seed)


def own_rows(rows, mesh):
    """This rank's part of a batch. Padding goes on the right, where a causal model needs no mask."""
    length = max(len(tokens) for field in rows.values() for tokens in field)
    ranks, batch = mesh.rows, {}
    for name, field in rows.items():
        padding = [IGNORED if name.endswith("labels") else 0]
        padded = torch.tensor([tokens + padding * (length - len(tokens)) for tokens in field])
        batch[name] = padded.tensor_split(ranks.size)[ranks.rank]
    return batch


def load_model(mesh, options):
    # Small updates would round away in 16 bits. A frozen base has none, and may keep its files' type.
    dtype = "auto" if options.lora and options.bf16 else torch.float32
    model, init = ps.meta_pretrained(options.model, AutoModelForCausalLM, dtype=dtype)
    if options.lora:
        config = peft.LoraConfig(
            r=options.lora, lora_alpha=2 * options.lora, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        model = peft.get_peft_model(model, config)
    apply, params = ps.functional(model, remat=GradientCheckpointingLayer if options.remat else None)
    return apply, ps.shard(
        params,
        mesh,
        init=init,
        seed=options.seed,
        zero=options.zero,
        compute_dtype=torch.bfloat16 if options.bf16 else None,
        experts=r".*\.experts" if "expert" in options.mesh else None,
    )


def train(mesh, options, data, apply, params, loss_fn, *args):
    """Minimise `loss_fn(params, batch, is_training, *args)`, from the last checkpoint if any, and export."""
    held_out = max(0, min(options.held_out, len(data) // 5))
    folder, result = options.out / "checkpoints", options.out / f"model-{options.steps}"
    size = len(data) - held_out
    lr = options.lr or options.full_lr * (10 if options.lora else 1)
    adamw = ps.optim.adamw(ps.optim.linear_decay(lr, options.steps), weight_decay=0.0)
    opt = ps.optim.chain(ps.optim.clip_by_global_norm(1.0), adamw)
    job = f"{options.script} on {options.model} and {options.data.name}"
    tree, done = {"params": params, "state": opt.init(params), "job": job}, 0

    def say(text):
        if mesh.rank == 0:
            print(text, flush=True)

    @functools.lru_cache(2)
    def order_in(epoch):
        return held_out + np.random.default_rng([options.seed, epoch]).permutation(size)

    def rows_of(step):
        """They do not depend on the ranks."""
        places = range(step * options.batch, (step + 1) * options.batch)
        return data[[order_in(place // size)[place % size] for place in places]]

    def evaluate(step):
        if held_out:
            loss = eval_fn(params, own_rows(data[:held_out], mesh), False, *args)
            say(f"step {step}: held-out loss {loss:.4f}")

    ps.checkpoint.check_folder(folder, mesh, step=options.steps)
    if ps.latest_step(folder, mesh) is not None:
        tree, done = ps.restore(folder, tree, mesh, missing="keep", donate=True)
        if tree["job"] != job:
            raise ValueError(f"{folder} is from {tree['job']}: choose another --out")
        say(f"resumed from step {done}")
    if done < options.steps and result.exists():
        raise ValueError(f"{result} is from an earlier run: delete it, or choose another --out")
    params, state = tree["params"], tree["state"]
    grad_fn = ps.value_and_grad(loss_fn, mesh, microbatches=options.microbatches)
    eval_fn = ps.evaluate(loss_fn, mesh, microbatches=options.microbatches * (held_out // options.batch + 1))
    evaluate(done)
    for step in range(done + 1, options.steps + 1):
        started = time.perf_counter()
        key = options.seed * 2**32 + step
        loss, grads = grad_fn(params, own_rows(rows_of(step - 1), mesh), True, *args, key=key)
        params, state = ps.step(opt, params, state, grads, mesh, donate=True)
        say(f"step {step}/{options.steps}: loss {loss:.4f}, {time.perf_counter() - started:.1f} s")
        stops = mesh.stop_requested()
        if stops or step % options.save_every == 0 or step == options.steps:
            tree = {"params": params, "state": state, "job": job}
            ps.save(folder, tree, mesh, step=step, keep=2, frozen=False)
            if stops:
                return say(f"stopped at step {step}")
            evaluate(step)

    if not (result / "tokenizer_config.json").exists():
        ps.save_pretrained(result, apply, params, mesh)
        if mesh.rank == 0:
            AutoTokenizer.from_pretrained(options.model).save_pretrained(result)
    return say(f"the model is in {result}")


def run(main, options, encode):
    """Call `main(mesh, options, data)` on each rank: those of torchrun, or new ones on this host."""
    if "pipe" in options.mesh:
        sys.exit("--mesh: a pipeline needs its own grad_fn; see docs/pipelines.md")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    try:
        data = read_data(options, tokenizer, encode)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        sys.exit(f"{options.data}: {error.__cause__ or error}")

    def on_rank(backend):
        main(backend.mesh(**options.mesh), options, data)

    if "RANK" in os.environ:
        on_rank(ps.connect())
    else:
        ps.launch(on_rank, ranks=math.prod(options.mesh.values()))
