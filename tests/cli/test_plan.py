import json
import math
from pathlib import Path

import pytest
import torch
import transformers

import purescale as ps
from benchmarks import plans as benchmark
from purescale.cli import main
from tests.planning.jobs import loss_of

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
JOB = "--gpus 2 --gpu h100 --batch 4 --length 8"
FIXED = "--mesh pipe=1,data=2 --zero 3 --microbatches 2 --schedule 1f1b --remat full"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    transformers.LlamaConfig(**SIZES, num_hidden_layers=4).save_pretrained("llama")

    def output(arguments):
        try:
            main(["plan", *arguments.split()])
        except SystemExit as stop:
            return stop.code
        return capsys.readouterr().out

    return output


def test_a_fixed_plan_is_listed_even_if_it_does_not_fit(run):
    (plan,) = json.loads(run(f"llama/config.json {JOB} {FIXED} --memory-gib 1e-6 --json"))
    assert plan.pop("step_seconds") > 0 and plan.pop("peak_bytes") > 1e-6 * 2**30
    choices = {
        "mesh": {"pipe": 1, "data": 2},
        "zero": 3,
        "microbatches": 2,
        "schedule": None,
        "remat": "full",
    }
    assert plan == choices | {"fits": False}


def test_a_search_shows_its_best_plans_and_code_that_runs(run):
    text = run(f"llama {JOB} --mesh data=2 --remat none")
    assert "Predictions" in text and "\n1: compute" in text and "seconds a step" in text
    assert_code_runs(text)


def assert_code_runs(text):
    code = text[text.index("config = ") :]
    tokens = torch.randint(64, (2, 8))

    def train(backend):
        names = {"ps": ps, "torch": torch, "transformers": transformers, "backend": backend}
        exec(code, names := names | {"loss_fn": lambda y, x: ps.Mean(loss_of(y.logits, x), 1)})
        return names["grad_fn"](names["params"], tokens)[0].item()

    with torch.compiler.set_stance("force_eager"):
        first, second = ps.launch(train, ranks=2, engine="simulated")
    assert first == second == pytest.approx(math.log(64), rel=0.05)


def test_the_benchmark_predicts_what_the_command_prints(run):
    published = next(x for x in benchmark.RUNS if x["model"] == "mpt-1b")
    Path("config.json").write_text(json.dumps(benchmark.config_of(published)))
    (printed,) = json.loads(run(f". {' '.join(benchmark.arguments_of(published))} --json"))
    (plan,) = benchmark.predict([published])
    assert (printed["step_seconds"], printed["peak_bytes"]) == (plan.step_seconds, plan.peak_bytes)
    assert plan.step_seconds == pytest.approx(float(published["step_seconds"]), rel=0.15)


@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
def test_the_published_runs_are_predicted_within_the_stated_errors():
    plans = benchmark.predict(benchmark.RUNS)
    assert benchmark.mean_error(benchmark.RUNS, (x.step_seconds for x in plans), "step_seconds") <= 12
    assert benchmark.mean_error(benchmark.RUNS, (x.peak_bytes / 2**30 for x in plans), "peak_gib") <= 10
    assert benchmark.worst_choice(benchmark.RUNS, plans)[1] <= 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"llama {JOB} --mesh data=3", "multiply to the 2 ranks, and {'data': 3} do not"),
        (f"llama {JOB} --mesh data", "as in pipe=4,data=2"),
        (f"llama {JOB} --mesh data=2,data=1", "each axis once"),
        (f"llama {JOB} --gpu z80", "the GPU 'z80' is not known"),
        (f"llama {JOB} --mesh data=2 --remat full --memory-gib 1e-6", "GiB over"),
        (f"absent.json {JOB}", "absent.json is not a file"),
        (f"notes.txt {JOB}", "notes.txt is not the config of a causal language model"),
        (f"other.json {JOB}", "model_type"),
        (f". {JOB}", "is not the config"),
        ("llama --gpus 2", "required: --gpu, --batch, --length"),
    ],
)
def test_bad_input_gets_one_line(run, arguments, message):
    Path("notes.txt").write_text("Hello.")
    Path("other.json").write_text('{"width": 3}')
    error = run(arguments)
    assert error.startswith("error: ") and message in error and "\n" not in error


@pytest.mark.exhaustive
def test_a_mixture_is_offered_the_expert_axis_and_that_plan_runs(run):
    sizes = SIZES | {"num_key_value_heads": 2, "num_hidden_layers": 3, "num_local_experts": 2}
    transformers.MixtralConfig(**sizes).save_pretrained("mixtral")
    assert {"expert": 2} in [plan["mesh"] for plan in json.loads(run(f"mixtral {JOB} --remat none --json"))]
    assert_code_runs(run(f"mixtral {JOB} --remat none --mesh expert=2"))
