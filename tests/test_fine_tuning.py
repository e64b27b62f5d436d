"""examples/sft.py and examples/dpo.py, against plain torch and trl."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import datasets
import peft
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers as hf
from torch.testing import assert_close

import purescale as ps
from tests.real_models.zoo import download
from tests.test_examples import EXAMPLES, run  # noqa: F401

slow = pytest.mark.exhaustive
LR, STEPS = 0.01, 3
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
TURNS = [("a b", "c", "d a b"), ("b", "a a d c", "b"), ("c d a", "b b", "a c")]


def said(role, content):
    return [{"role": role, "content": content}]


ROWS = {
    "text": [{"text": f"{q} {a} "} for q, a, _ in TURNS],
    "messages": [{"messages": said("user", q) + said("assistant", a)} for q, a, _ in TURNS],
    "pairs": [{"prompt": q, "chosen": f" {a} ", "rejected": f" {b} "} for q, a, b in TURNS],
    "chat pairs": [
        {"prompt": said("user", q), "chosen": said("assistant", a), "rejected": said("assistant", b)}
        for q, a, b in TURNS
    ],
}
ROWS["whole chats"] = [
    {"prompt": "", "chosen": x["prompt"] + x["chosen"], "rejected": x["prompt"] + x["rejected"]}
    for x in ROWS["chat pairs"]
]
WORDS = ["end", "user", "assistant", "a", "b", "c", "d"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, vocab_size=7, initializer_range=0.3)).save_pretrained(folder)
    return folder


@pytest.fixture
def tune(run, base, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def tune(script, rows, *options, model=base, out="out"):
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        (data := tmp_path / "data.jsonl").write_text("\n".join(lines))
        usual = ["--out", tmp_path / out, "--steps", STEPS, "--batch", 3, "--lr", LR, "--mesh", "data=2"]
        return run(script, model, data, *usual, *options)

    return tune


def losses_in(output, kind=r"\d"):
    return [float(loss) for loss in re.findall(rf"{kind}:? loss (\d+\.\d+)", output)]


def log_probability(model, prompt, answer):
    ids = torch.tensor([WORDS.index(word) for word in f"{prompt} {answer}".split()])
    each = -F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
    return each[max(len(prompt.split()) - 1, 0) :]


def plain_loss(kind, model, reference):
    form = "{0}|{1} end" if kind in ("text", "pairs") else "user {0} end assistant|{1} end"
    if kind in ("text", "messages"):
        return -torch.cat(
            [log_probability(model, "", form.format(*x).replace("|", " ")) for x in TURNS]
        ).mean()

    def reward(prompt, answer):
        pair = form.format(prompt, answer).split("|")
        return 0.1 * (log_probability(model, *pair) - log_probability(reference, *pair).detach()).sum()

    return -torch.stack([F.logsigmoid(reward(q, a) - reward(q, b)) for q, a, b in TURNS]).mean()


QUICK = [("text", 0, ()), ("messages", 3, ("--lora", 2)), ("pairs", 0, ("--lora", 2)), ("chat pairs", 3, ())]
MORE = [(), ("--lora", 2, "--remat"), ("--microbatches", 2, "--mesh", "replica=2,data=2")]
MORE += [(*lora, "--mesh", mesh) for lora in ((), ("--lora", 2)) for mesh in ("tensor=2", "context=2")]
ALL = [pytest.param(kind, zero, more, marks=slow) for kind in ROWS for zero in (0, 3) for more in MORE]


@pytest.mark.parametrize(("kind", "zero", "more"), [*QUICK, *ALL], ids=str)
def test_each_example_equals_plain_torch(kind, zero, more, tune, base, tmp_path):
    script, load = (
        "sft.py" if kind in ("text", "messages") else "dpo.py",
        hf.AutoModelForCausalLM.from_pretrained,
    )
    model, reference = load(base), load(base)
    if "--lora" in more:  # A step that moves nothing gives the adapter's random start.
        tune(script, ROWS[kind], "--lora", 2, "--steps", 1, "--lr", 1e-30, "--mesh", "data=1", out="start")
        model = peft.PeftModel.from_pretrained(model, tmp_path / "start" / "model-1", is_trainable=True)
    opt, expected = torch.optim.Adam(model.parameters(), LR), []
    schedule = torch.optim.lr_scheduler.LinearLR(opt, 1.0, 0.0, STEPS)
    for _ in range(STEPS):
        opt.zero_grad()
        (loss := plain_loss(kind, model, reference)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        schedule.step()
        expected.append(loss.item())
    assert losses_in(tune(script, ROWS[kind], "--zero", zero, *more)) == pytest.approx(expected, abs=2e-4)
    ids = torch.arange(7)[None]
    assert_close(load(tmp_path / "out" / f"model-{STEPS}")(ids).logits, model(ids).logits, rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("script", "kind"), [("dpo.py", "pairs"), pytest.param("sft.py", "text", marks=slow)]
)
def test_a_run_resumes_on_other_ranks(script, kind, tune, tmp_path):
    options = script, ROWS[kind] * 2, "--batch", 2, "--save-every", 2
    whole = tune(*options)
    ps.checkpoint.rollback(tmp_path / "out" / "checkpoints", step=2)
    with pytest.raises(ps.CollectiveError, match="model-3 is from an earlier run"):
        tune(*options, "--mesh", "data=1")
    shutil.rmtree(tmp_path / "out" / "model-3")
    resumed = tune(*options, "--mesh", "data=3", "--zero", 1)
    assert "resumed from step 2" in resumed
    assert losses_in(resumed) == pytest.approx(losses_in(whole)[2:], abs=2e-4)
    assert losses_in(resumed, "held-out") == pytest.approx(losses_in(whole, "held-out")[1:], abs=2e-4)


@pytest.mark.parametrize(
    ("script", "rows", "message"),
    [
        ("sft.py", [{"body": "a"}], r'row 1: it has no field "text" or "messages", only \[.body'),
        ("sft.py", [{"text": "a "}, {"other": 1}], 'row 2: it has no field "text"'),
        ("sft.py", [{"messages": [{"from": "human", "value": "a"}]}], 'row 1: the message .* needs a "role"'),
        ("sft.py", [{"text": ""}], "no row has anything to learn"),
        ("sft.py", [], "it is empty"),
        ("sft.py", [{"text": "a b"}, "", '{"text": "a" "b"}', {"text": "c d"}], "line 3 is not JSON"),
        ("sft.py", [{"text": "a b"}, '{"text": "a'], "line 2 is not JSON"),
        ("dpo.py", [{"prompt": "a", "chosen": "b"}], 'row 1: it has no field "rejected"'),
        ("dpo.py", [ROWS["chat pairs"][0] | {"chosen": "a"}], "must be all texts, or all lists"),
    ],
)
def test_bad_data_is_named(script, rows, message, tune):
    with pytest.raises(SystemExit, match=rf"data\.jsonl: .*({message})"):
        tune(script, rows)


def test_messages_need_a_chat_template(tune, base, tmp_path):
    bare = shutil.copytree(base, tmp_path / "bare", ignore=shutil.ignore_patterns("chat_template.*"))
    with pytest.raises(SystemExit, match=r"it holds messages, but .*bare has no chat template"):
        tune("sft.py", ROWS["messages"], model=bare)


@slow
@pytest.mark.parametrize("kind", ["pairs", "chat pairs"])
def test_the_dpo_loss_is_trls_once_the_policy_has_moved(kind, tune, base, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    trl = pytest.importorskip("trl", reason="it is in the extra `oracles`")
    tune("dpo.py", ROWS[kind])
    ours = losses_in(tune("dpo.py", ROWS[kind], "--steps", STEPS + 1))[0]
    moved, reference = map(
        hf.AutoModelForCausalLM.from_pretrained, (tmp_path / "out" / f"model-{STEPS}", base)
    )
    trainer = trl.DPOTrainer(
        moved,
        reference,
        trl.DPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list(ROWS[kind]),
        processing_class=hf.AutoTokenizer.from_pretrained(base),
    )
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    assert ours < 0.6 and ours == pytest.approx(theirs.item(), abs=1e-4)


@slow
@pytest.mark.timeout(3000)
def test_smollm2_learns_survives_a_kill_and_generates(tmp_path):
    name = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    command = [sys.executable, EXAMPLES / "sft.py", name, EXAMPLES / "chats.jsonl", "--out", tmp_path]
    command += "--lora 8 --steps 10 --batch 2 --save-every 3 --lr 2e-3".split()  # noqa: SIM905
    before = ""
    with subprocess.Popen(
        [*command, "--mesh", "data=2"], stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as job:
        while "step 7/" not in before and (line := job.stdout.readline()):
            before += line
        os.killpg(job.pid, signal.SIGKILL)
    after = subprocess.check_output([*command, "--mesh", "data=1", "--zero", "0"], text=True)
    print(before, after)
    assert "resumed from step 6" in after
    assert losses_in(after)[0] == pytest.approx(losses_in(before)[6], abs=1e-3)
    assert losses_in(after, "held-out")[-1] < 0.5 * losses_in(before, "held-out")[0]

    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "model-10", dtype=torch.float32)
    adapter = sum(x.nbytes for path, x in model.named_parameters() if "lora_" in path)
    stored = sum(file.stat().st_size for file in (tmp_path / "checkpoints" / "step-10").iterdir())
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "model-10")
    question = said("user", "What is the capital of Germany?")
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    answer = tokenizer.decode(model.generate(**prompt, max_new_tokens=12)[0, prompt.input_ids.shape[1] :])
    print(f"{answer!r}; the checkpoint is {stored / (3 * adapter):.3f} x the adapter and its two moments")
    assert stored <= 1.1 * 3 * adapter
    assert "Berlin" in answer


@slow
def test_torchrun_resumes_a_run_that_was_asked_to_stop(base, tmp_path):
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, ROWS["chat pairs"])))
    command = [
        EXAMPLES / "dpo.py",
        base,
        data,
        "--out",
        tmp_path,
        "--mesh",
        "data=2",
        "--lora",
        "2",
        "--bf16",
    ]
    with subprocess.Popen([sys.executable, *command, "--steps", "9999"], stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.terminate()
        step = int(re.search(rb"stopped at step (\d+)", job.stdout.read())[1])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    output = subprocess.check_output(
        [*torchrun, "--nproc-per-node=2", *command, f"--steps={step + 1}"], text=True
    )
    assert f"resumed from step {step}" in output and "the model is in" in output


@slow
def test_the_folder_of_another_job_is_not_resumed(tune):
    tune("sft.py", ROWS["text"], "--steps", 1, "--mesh", "data=1")
    with pytest.raises(ps.CollectiveError, match=r"is from sft\.py on .*: choose another --out"):
        tune("dpo.py", ROWS["pairs"], "--mesh", "data=1")
