"""Supervised fine-tuning of a causal language model. Run it again to resume, in any layout.

python examples/sft.py HuggingFaceTB/SmolLM2-135M-Instruct examples/chats.jsonl --mesh data=2 --lora 8

Each row has a "text", or "messages" of {"role": ..., "content": ...}. The loss is over all of its tokens.
"""

from fine_tuning import load_model, make_parser, run, tokens_of, train


def encode(tokenizer, row):
    if not row.keys() & {"messages", "text"}:
        raise ValueError(f'it has no field "text" or "messages", only {list(row)}')
    tokens = tokens_of(tokenizer, row.get("messages") or row.get("text", []))
    return {"input_ids": tokens, "labels": tokens}


def main(mesh, options, data):
    apply, params = load_model(mesh, options)
    training, evaluating = apply.with_training(True), apply.with_training(False)

    def loss_fn(params, batch, is_training):
        return (training if is_training else evaluating)(params, **batch, use_cache=False).loss

    train(mesh, options, data, apply, params, loss_fn)


if __name__ == "__main__":
    run(main, make_parser(__doc__, out="runs/sft", lr=2e-5).parse_args(), encode)
