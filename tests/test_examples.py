import re
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as hf

import purescale as ps
from tests.real_models.zoo import download

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example as a script, by default on simulated ranks, and returns what it printed."""

    def run(name, *arguments, engine="simulated"):
        monkeypatch.setattr(ps, "launch", partial(ps.launch, engine=engine))
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def figures(text):
    return [float(figure) for figure in re.findall(r"\d+\.\d+", text)]


def test_summarise(run, tmp_path):
    original = hf.T5ForConditionalGeneration.from_pretrained(download("google-t5/t5-small"))
    output = run("summarise.py", "--steps", 1, "--length", 2, "--save", tmp_path)
    assert len(re.findall(r"^summary: \w", output, re.MULTILINE)) == 2
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path)
    pair = tokenizer(
        "summarize: Heavy snow fell through the night, so all schools in the valley will stay closed.",
        text_target="Snow closes schools.",
        return_tensors="pt",
    )
    assert hf.T5ForConditionalGeneration.from_pretrained(tmp_path)(**pair).loss < 0.9 * original(**pair).loss


def test_summarise_names_a_bad_line(run, tmp_path):
    (data := tmp_path / "pairs.jsonl").write_text('\ufeff{"text": "a", "summary": "b"}\r\n\r\n{"text": "a"}')
    with pytest.raises(SystemExit, match="line 3 is not like"):
        run("summarise.py", "--data", data)


def test_per_example_clipping(run):
    clipped, unclipped = figures(run("per_example_clipping.py"))
    assert clipped < 0.2 and unclipped > 1


def test_meta_learning(run):
    before, after = figures(run("meta_learning.py"))
    assert after < 0.7 * before


def test_ema_on_real_processes(run):
    last, averaged = figures(run("ema.py", engine="auto"))
    assert averaged < last / 2


def test_own_optimizer(run):
    one_first, one_last, *two = figures(run("own_optimizer.py"))
    assert one_last < one_first / 4
    assert two == [one_first, one_last]


@pytest.mark.exhaustive
def test_every_axis(run):
    example = runpy.run_path(str(EXAMPLES / "every_axis.py"))
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**example["SIZES"], num_hidden_layers=2))
    opt, expected = torch.optim.AdamW(model.parameters(), 1e-2), []
    text = ps.models.read_text(length=example["LENGTH"])
    for step in range(example["STEPS"]):
        opt.zero_grad()
        (loss := model(**example["inputs"](text.batch(example["ROWS"], seed=0, step=step))).loss).backward()
        opt.step()
        expected.append(loss.item())
    assert figures(run("every_axis.py")) == pytest.approx(expected, abs=1e-3)
