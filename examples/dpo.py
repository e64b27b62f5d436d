"""Direct preference optimisation of a causal language model. Run it again to resume, in any layout.

python examples/dpo.py HuggingFaceTB/SmolLM2-135M-Instruct examples/preferences.jsonl --mesh data=2 --lora 8

Each row has a "prompt", a "chosen" answer and a "rejected" one: three texts, or three lists of messages.
"""

import optree
import torch
import torch.nn.functional as F
from fine_tuning import IGNORED, load_model, make_parser, run, tokens_of, train

import purescale as ps

ANSWERS = ("chosen", "rejected")


def encode(tokenizer, row):
    if lacking := [name for name in ("prompt", *ANSWERS) if name not in row]:
        raise ValueError(f'it has no field "{lacking[0]}", only {list(row)}')
    prompt, answers = row["prompt"], [row[name] for name in ANSWERS]
    if isinstance(prompt, str) and all(isinstance(x, list) and x[1:] for x in answers):
        # As in UltraFeedback, each answer is the whole conversation.
        prompt, wholes = answers[0][:-1], answers
    elif all(isinstance(x, type(prompt)) for x in answers) and isinstance(prompt, str | list):
        wholes = [prompt + x for x in answers]
    else:
        raise ValueError('"prompt", "chosen" and "rejected" must be all texts, or all lists of messages')
    wholes = [tokens_of(tokenizer, x) for x in wholes]
    # A token may span the end of the prompt.
    places = zip(tokens_of(tokenizer, prompt, is_prompt=True), *wholes, strict=False)
    start = [*(len(set(tokens)) == 1 for tokens in places), False].index(False)
    labels = {
        f"{name}_labels": [IGNORED] * start + x[start:] for name, x in zip(ANSWERS, wholes, strict=True)
    }
    return dict(zip(ANSWERS, wholes, strict=True)) | labels


def preference(apply, params, batch):
    """For each row, by how much the log-probability of the chosen answer exceeds the rejected one's."""
    tokens, labels = (torch.cat([batch[name + end] for name in ANSWERS]) for end in ("", "_labels"))
    logits = apply(params, input_ids=tokens, use_cache=False).logits
    targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    chosen, rejected = losses.view(2, -1, tokens.shape[1]).sum(2)
    return rejected - chosen


def main(mesh, options, data):
    apply, params = load_model(mesh, options)
    policy = apply.with_training(False)  # Dropout would count as a difference from the reference.
    # With LoRA the base is the reference. Otherwise it is a second sharded tree, which is never saved.
    reference = None if options.lora else optree.tree_map(torch.clone, params)

    def loss_fn(params, batch, is_training, reference):
        with torch.no_grad():
            if reference is None:
                before = preference(policy.without_adapters(), params, batch)
            else:
                before = preference(policy, reference, batch)
        losses = -F.logsigmoid(options.beta * (preference(policy, params, batch) - before))
        return ps.Mean(losses.sum(), len(losses))

    train(mesh, options, data, apply, params, loss_fn, reference)


if __name__ == "__main__":
    parser = make_parser(__doc__, out="runs/dpo", lr=1e-6)
    parser.add_argument("--beta", type=float, default=0.1, help="higher stays nearer the reference (0.1)")
    run(main, parser.parse_args(), encode)
