"""An unedited Llama on 16 simulated ranks, with pipe, data, context and tensor axes, from a plan."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import purescale as ps

ROWS, LENGTH, STEPS = 8, 16, 4
SIZES = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}


def inputs(batch):
    return {"input_ids": batch["input"], "labels": batch["input"], "use_cache": False}


def loss_fn(output, batch):
    return output.loss


def train(backend, model, plan, text):
    mesh = backend.mesh(**plan.mesh)
    apply, params = ps.functional(model)
    stages = ps.split(apply, at=list(plan.cuts), example=text.batch(2, seed=0, step=0), inputs=inputs)
    sizes = {"microbatches": plan.microbatches, "stages_per_device": plan.stages_per_device}
    schedule = ps.schedule_microbatches(plan.schedule, devices=plan.mesh["pipe"], **sizes)
    pipe = ps.pipeline(stages, loss_fn, schedule, mesh)
    params = ps.shard(params, mesh, zero=plan.zero, placement=pipe.param_placement)
    opt = ps.optim.adamw(1e-2)
    state = opt.init(params)
    for step in range(STEPS):
        batch = text.batch(ROWS, seed=0, step=step)
        own = {name: x.chunk(mesh.rows.size)[mesh.rows.rank] for name, x in batch.items()}
        loss, grads = pipe.value_and_grad(params, own)
        params, state = ps.step(opt, params, state, grads, mesh, donate=True)
        if mesh.rank == 0:
            print(f"step {step}: loss {loss:.4f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SIZES, num_hidden_layers=2))
    text, cluster = ps.models.read_text(length=LENGTH), ps.Cluster.of("h100", devices=16)
    # So small a model needs none of these axes. Without `mesh`, the plan chooses them too.
    fixed = {"mesh": {"pipe": 2, "data": 2, "context": 2, "tensor": 2}, "remat": "none", "compile": False}
    example = text.batch(1, seed=0, step=0)
    plan, *_ = ps.plan(model, example, cluster, rows=ROWS, loss_fn=loss_fn, inputs=inputs, **fixed)
    print(f"{plan.mesh}, level {plan.zero}, {plan.schedule}, microbatches: {plan.microbatches}")
    ps.launch(train, model, plan, text, ranks=16, engine="simulated")
