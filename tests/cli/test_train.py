"""The command on simulated ranks, beside plain torch in one process."""

import functools
import io
import json
import math
import os
import re
import signal
import sys
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import purescale as ps
from purescale.cli import main
from purescale.cli.train import join
from purescale.comm.backend import local_backend
from purescale.models import expert_language_model, language_model, read_text
from tests.helpers import swept
from tests.modules.test_compilation import Counting

TINY = "--width 16 --layers 3 --batch 8 --length 8 --seed 5 --device cpu"


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ps, "launch", functools.partial(ps.launch, engine="simulated"))
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # Simulated ranks are threads.

    def run(flags):
        try:
            main(f"train {TINY} --steps 4 {flags}".split())
        except SystemExit as ending:
            run.output, run.notices = capsys.readouterr()
            return ending.code
        run.output, run.notices = capsys.readouterr()
        return run.output

    return run


@pytest.fixture
def train(command):
    def run(flags):
        result = json.loads(command(f"--json {flags}"))
        assert list(result) == ["losses", "grad_norms", "tokens_per_second", "flops_per_second"]
        return torch.tensor([result["losses"], result["grad_norms"]])

    return run


@functools.cache
def one_process():
    torch.manual_seed(5)
    model, text = language_model(vocabulary=256, width=16, layers=3), read_text(length=8)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))

    def loss_on(batch):
        return F.cross_entropy(model(batch["input"]).flatten(0, 1), batch["target"].flatten())

    steps = []
    for step in range(4):
        optimizer.param_groups[0]["lr"] = 3e-3 * (step + 1) / 10
        optimizer.zero_grad()
        loss = loss_on(text.batch(8, seed=5, step=step))
        loss.backward()
        steps.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()))
        optimizer.step()
    return torch.tensor(steps).T, loss_on(text.held_out_batch(64)).item()


@pytest.mark.parametrize(
    "layout",
    [
        "--ranks 1",
        "--ranks 2 --zero 0 --microbatches 3",
        "--ranks 3 --zero 1",
        "--ranks 3 --zero 3 --microbatches 3",
        "--ranks 2 --zero 3 --offload",
        "--ranks 1 --offload",
        "--zero 3 --remat selective",
        "--pipeline 1f1b",
        "--pipeline zb_v --pipe-devices 2 --microbatches 3",
        "--pipeline gpipe --ranks 4 --pipe-devices 2 --zero 3",
        "--pipeline auto --ranks 5 --microbatches 9",
        "--pipeline zb_h1 --ranks 1 --offload",
        pytest.param("--context 2 --ranks 4 --zero 3", marks=pytest.mark.exhaustive),
        pytest.param("--tensor 2 --pipeline 1f1b --remat full", marks=pytest.mark.exhaustive),
    ],
)
def test_every_layout_trains_as_one_process(train, layout):
    torch.testing.assert_close(train(layout), one_process()[0])


def test_bfloat16_rounds_but_follows(train):
    assert 1e-5 < (train("--dtype bfloat16") / one_process()[0] - 1).abs().max() < 0.02


def test_remat_runs_again_what_it_names(train, monkeypatch):
    def flops_and_relus(remat):
        monkeypatch.setattr(F, "relu", relu := Mock(wraps=lambda x, inplace: x.relu()))
        with FlopCounterMode(display=False) as counter:
            train(f"--ranks 1 --steps 1 --remat {remat}")
        return counter.get_total_flops(), relu.call_count

    monkeypatch.setattr(ps, "launch", lambda fn, *args, **_: [fn(local_backend(), *args)])
    none, selective, full = map(flops_and_relus, ["none", "selective", "full"])
    assert none[0] == selective[0] < full[0] and (none[1], selective[1], full[1]) == (3, 6, 6)


@pytest.mark.parametrize(
    "flags",
    [
        "--zero 3",
        *(
            pytest.param(flags, marks=pytest.mark.exhaustive)
            for flags in (
                "--experts 4 --remat full",
                "--pipeline zb_h1 --remat selective",
                "--pipeline ampnet",
                "--tensor 2 --context 2",
                "--tensor 2 --pipeline zb_h1 --remat selective",
            )
        ),
    ],
)
def test_compiling_changes_no_loss(command, monkeypatch, flags):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=(compiler := Counting())))
    eager, compiled = (json.loads(command(f"--json {flags} {more}")) for more in ("", "--compile"))
    assert compiled["losses"] == pytest.approx(eager["losses"], rel=1e-5) and compiler.runs >= 2 * 3 * 4


@pytest.mark.parametrize("experts", [0, 1, 4])
def test_flops_are_those_that_torch_counts(command, experts):
    build = functools.partial(expert_language_model, experts=experts) if experts else language_model
    model = build(vocabulary=256, width=16, layers=3)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        output = model(torch.zeros(1, 8, dtype=torch.int64))
        (output[0] if experts else output).sum().backward()
    result = json.loads(command("--json --ranks 1 --steps 1 " + f"--experts {experts}" * bool(experts)))
    ratio = result["flops_per_second"] / result["tokens_per_second"]
    assert ratio == pytest.approx(counter.get_total_flops() / 8)


@pytest.mark.parametrize(("steps", "speed"), [(1, 64 / 100), (4, 64 / 2)])
def test_the_first_step_counts_only_if_it_is_alone(command, monkeypatch, steps, speed):
    monkeypatch.setattr(ps, "step", step := Mock(wraps=ps.step))
    clock = Mock(perf_counter=lambda: 98 * step.called + 2 * step.call_count)
    monkeypatch.setattr("purescale.cli.speed.time", clock)
    assert json.loads(command(f"--json --ranks 1 --steps {steps}"))["tokens_per_second"] == speed


def test_profile_writes_a_trace_of_the_later_steps(command, tmp_path):
    command("--json --ranks 2 --zero 3 --profile trace.json")
    names = [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert names.count("optimizer step") == names.count("forward of stage 0") == 2
    assert "absent" in str(command("--json --ranks 1 --profile absent/trace.json"))


def test_the_seed_matters(train):
    assert (train("--seed 6") - one_process()[0]).abs().min() > 1e-4


@pytest.mark.parametrize("layout", ["--zero 3", "--pipeline 1f1b"])
def test_it_ends_with_the_held_out_loss_and_a_sample(command, layout):
    output = command(layout)
    assert re.search(
        rf"step 4/4  loss {one_process()[0][0, -1]:.3f}  [\d,]+ tokens/s  [\d.]+ GFLOP/s  peak [\d,]+ MiB",
        output,
    )
    assert f"Held-out loss: {one_process()[1]:.3f} nats a byte" in output
    assert len(output.partition("Sample:\n")[2]) > 100


def test_experts_train_alike_on_any_number_of_ranks(train):
    alone = train("--experts 4 --ranks 1")
    assert not torch.allclose(alone, one_process()[0])
    for ranks, zero in [(2, 0), (4, 3)]:
        torch.testing.assert_close(train(f"--experts 4 --ranks {ranks} --zero {zero}"), alone)
    piped = train("--experts 4 --pipeline 1f1b --pipe-devices 2 --ranks 4 --microbatches 2")
    torch.testing.assert_close(piped, train("--experts 4 --ranks 2 --microbatches 2"))


def test_the_experts_load_is_shown(command):
    output = command("--experts 4 --layers 1 --steps 1")
    shares = re.search(r"Expert load: (\d+)% (\d+)% (\d+)% (\d+)%\n", output).groups()
    assert 98 <= sum(map(int, shares)) <= 102


def test_a_run_resumes_in_other_layouts(train):
    parts = [
        train("--checkpoint run --steps 1 --pipeline zb_v --pipe-devices 2"),
        train("--checkpoint run --steps 3 --ranks 3 --zero 3 --save-every 1"),
        train("--checkpoint run --ranks 1 --zero 0"),
        train("--checkpoint run"),
    ]
    assert [part.shape[1] for part in parts] == [1, 2, 1, 0]
    torch.testing.assert_close(torch.cat(parts, dim=1), one_process()[0])


def test_a_run_resumes_on_and_off_the_tensor_and_context_axes(train):
    layouts = ["--steps 1 --tensor 3", "--steps 2 --context 2", "--ranks 1"]
    parts = [train(f"--checkpoint run {layout}") for layout in layouts]
    torch.testing.assert_close(torch.cat(parts, dim=1), one_process()[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize(("axis", "weights"), [("tensor", "predict"), ("context", "stash")])
def test_splitting_values_changes_nothing_in_ampnet(command, axis, weights):
    run = f"--json --pipeline ampnet --microbatches 1 --lr 0.1 --weights {weights}"
    whole, split = (json.loads(command(f"{run} {more}"))["losses"] for more in ("", f"--{axis} 2"))
    assert split == pytest.approx(whole, rel=1e-4)


def test_a_resumed_run_is_the_same_bit_for_bit(train, tmp_path):
    parts = [train("--checkpoint run --steps 2"), train("--checkpoint run --save-every 1 --keep 2")]
    assert torch.equal(torch.cat(parts, dim=1), train(""))
    assert [int(re.search(r"\d+", path.name)[0]) for path in sorted(tmp_path.glob("run/step*"))] == [3, 4]


def test_each_ampnet_policy_starts_alike_and_ends_differently(command):
    runs = {}
    for weights in ["naive", "stash", "spectrain", "xpipe", "predict"]:
        result = json.loads(
            command(f"--json --pipeline ampnet --microbatches 1 --lr 0.1 --weights {weights}")
        )
        assert (len(result["losses"]), result["grad_norms"]) == (4, [])
        assert result["losses"][0] == pytest.approx(one_process()[0][0, 0].item())
        runs[weights] = result["losses"][-1]
    assert len(set(runs.values())) == 5


def test_ampnet_resumes_from_a_drain(command):
    def losses(flags):
        return json.loads(command(f"--json --layers 2 --pipeline ampnet --ranks 4 --pipe-devices 2 {flags}"))[
            "losses"
        ]

    whole = losses("--checkpoint whole --save-every 2")
    assert losses("--checkpoint halves --steps 2") + losses("--checkpoint halves") == whole


def test_a_checkpoint_goes_on_only_as_the_same_run(command, tmp_path):
    for name, text in {"a": "one text", "moved": "one text", "b": "two text"}.items():
        (tmp_path / name).write_text(text * 20)
    run = "--checkpoint run --json --ranks 1"
    command(f"{run} --data a --steps 1")
    for flags, difference in {
        "--data a --width 32 --seed 6": "--width 16 and --seed 5, not --width 32 and --seed 6",
        "--data a --experts 2": "no --experts, not --experts 2",
        "--data b": "--data .*, not --data",
        "": "--data .*, not no --data",
        "--data a --pipeline ampnet --weights spectrain": "AdamW .*, not SGD",
    }.items():
        assert re.match(f"error: run holds a run with {difference}", command(f"{run} {flags}"))
    assert ps.latest_step("run") == 1
    command(f"{run} --data moved --steps 2 --zero 3")
    assert command.notices == ""
    command(f"{run} --data a --steps 3 --lr 0.5 --batch 4")
    assert command.notices == (
        "run was trained with --lr 0.003 and --batch 8, and goes on with --lr 0.5 and --batch 4.\n"
    )
    assert ps.latest_step("run") == 3


def test_a_folder_that_cannot_be_saved_to_is_refused_before_any_step(command, tmp_path, monkeypatch):
    command("--json --checkpoint run")
    (tmp_path / "file").touch()
    monkeypatch.setattr(ps, "step", None)
    assert "folder above" in command("--steps 5 --checkpoint run/step-4")
    assert "file/run is a file, or within one" in command("--checkpoint file/run")


def test_a_diverged_run_stops_with_an_error_and_still_prints_json(command):
    assert re.fullmatch("error: the run has diverged: by step 10 .*", command("--lr 1e30 --json --steps 99"))
    losses = json.loads(command.output, parse_constant=pytest.fail)["losses"]
    assert (len(losses), losses[-1]) == (10, None)


@pytest.mark.parametrize(
    "flags",
    [
        "--lr 3e30 --save-every 2",
        swept("--lr 30 --save-every 2"),
        "--lr 1 --save-every 4 --keep 1",
        swept("--lr 3e3 --save-every 1 --keep 1"),
        "--lr 3e3 --save-every 1 --keep 1 --pipeline 1f1b",
        "--lr 3e3 --save-every 2 --keep 1 --pipeline ampnet",
    ],
)
def test_a_mistyped_rate_leaves_the_good_checkpoint_the_newest(command, tmp_path, flags):
    command("--json --checkpoint run")
    error = command(f"--json --checkpoint run --steps 8 {flags}")
    assert re.fullmatch("error: the run has diverged.*lower --lr.*run is step 4.", error)
    assert os.listdir(tmp_path / "run") == ["step-4"]


def test_a_run_is_held_to_the_checkpoint_that_it_resumed_and_goes_on_from_it(command, tmp_path):
    run = "--json --ranks 1 --layers 1 --checkpoint run --keep 1"
    command(f"{run} --lr 0.03 --steps 30")
    error = command(f"{run} --lr 0.5 --steps 32")
    best, loss = map(float, re.search(r"risen from (\S+) to (\S+)\. ", error).groups())
    assert best + 1 < loss < math.log(256) + 1
    assert os.listdir(tmp_path / "run") == ["step-30"]
    command(f"{run} --lr 0.03 --steps 32")
    assert os.listdir(tmp_path / "run") == ["step-32"]


def test_a_second_job_is_kept_out_of_a_folder_while_the_first_lives(command, tmp_path, monkeypatch):
    def first_job(*args, **options):
        monkeypatch.setattr(ps, "step", step)
        refusals.append(command("--json --ranks 1 --checkpoint run --seed 6"))
        return step(*args, **options)

    refusals, step = [], ps.step
    monkeypatch.setattr(ps, "step", first_job)
    command("--json --ranks 1 --checkpoint run")
    assert refusals == ["error: another job is using run: end it, or change --checkpoint."]
    assert ps.restore("run", ps.checkpoint.contents("run"))[0]["settings.seed"] == 5


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lr 0.03", "--lr 0.003, and rank 1 with --lr 0.03"),
        ("--steps 5 --zero 3", "rank 1 with --steps 5 and --zero 3"),
        ("--json --save-every 2", "no --json and no --save-every, and rank 1 with --json and --save-every 2"),
        ("--data other.txt", "--data .*checksum.*, and rank 1 with --data"),
        ("--data missing.txt", "missing.txt.*on rank 1"),
        ("--checkpoint elsewhere", "elsewhere is not the same folder on every rank"),
    ],
)
def test_hosts_that_cannot_end_well_all_say_so_before_any_step(command, tmp_path, monkeypatch, flags, cause):
    def host(backend):
        with pytest.raises((ValueError, OSError), match=cause):
            join(backend, jobs[backend.rank])

    for name, text in {"a.txt": "one text", "moved.txt": "one text", "other.txt": "two text"}.items():
        (tmp_path / name).write_text(text * 20)
    jobs = []
    monkeypatch.setattr("purescale.cli.train.start", jobs.append)
    monkeypatch.setattr(ps, "step", None)
    command("--checkpoint run --data a.txt")
    command(f"--checkpoint run --data moved.txt --timeout 5 {flags}")
    ps.launch(host, ranks=2)


def test_the_timeout_reaches_the_ranks(command, monkeypatch):
    asked = []
    monkeypatch.setattr(ps, "launch", lambda *_, **options: asked.append(options["timeout"]) or [4])
    monkeypatch.setattr(ps, "connect", lambda **options: asked.append(options["timeout"]) or local_backend())
    command("--timeout 7.5")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    command("--timeout 9 --json")
    assert asked == [7.5, 9]
    monkeypatch.setattr(ps, "connect", Mock(side_effect=RuntimeError("1/2 clients joined\nframe #0")))
    assert re.fullmatch(r"error: the ranks did not meet \(1/2 clients joined\).*--timeout\.", command(""))


@pytest.mark.parametrize(
    "words",
    ["train --checkpoint", "train --data", "train", "train --steps", "list", "export run", "schedule", ""],
)
def test_no_command_shows_the_secret_in_a_url(words):
    with pytest.raises(SystemExit, match=r"error: .*memory://(\.\.\.|bucket)") as ending:
        main([*words.split(), "memory://me:a' \"hunter2@bucket/run.json?token=hunter2"])
    assert "hunter2" not in ending.value.code


@pytest.mark.parametrize("encoding", ["ascii", "latin-1"])
def test_every_command_prints_in_any_encoding(command, monkeypatch, encoding):
    def printed(words):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
        main(words.split())
        return sys.stdout.buffer.getvalue().decode(encoding)

    ps.save("run", {"params": {"重み": torch.ones(1)}}, None, step=0)
    assert "Sample:" in printed(f"train {TINY} --layers 1 --ranks 1 --steps 1")
    assert "\\" not in printed("schedule 1f1b") + printed("schedule -d 2 -m 2")
    assert r"params.\u91cd\u307f" in printed("list run")
    assert printed("export run 重") == "\\u91cd/model.safetensors\n"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data missing.txt", "No such file.*missing.txt"),
        ("--data empty.txt", "empty.txt is empty"),
        ("--data short.txt", "short.txt has only 5 bytes"),
        ("--data .", "directory"),
        ("--checkpoint short.txt/run", "short.txt/run is a file, or within one"),
        ("--ranks 0", "--ranks: must be a whole number from 1"),
        ("--ranks two", "--ranks: must be a whole number from 1, not 'two'"),
        ("--zero 4", "--zero: invalid choice"),
        ("--seed -1", "--seed"),
        ("--lr nan", "--lr"),
        ("--width 129", "heads do not divide"),
        ("--device cuda:7", "cuda:7"),
        ("--pipeline zb", "gpipe.*1f1b"),
        ("--pipe-devices 2", "needs --pipeline"),
        ("--pipeline 1f1b --ranks 3 --pipe-devices 2", "multiple of --pipe-devices 2"),
        ("--tensor 2 --context 3 --ranks 4", "multiple of --context 3 times --tensor 2"),
        ("--tensor 2 --pipeline 1f1b --ranks 1", "multiple of --tensor 2"),
        ("--context 2 --experts 2", "does not combine"),
        ("--pipeline ampnet --context 2 --zero 3", "--zero 2"),
        ("--pipeline zb_v --ranks 3", "6 stages"),
        ("--pipeline ampnet --pipe-devices 1 --ranks 2 --zero 3", "--zero 2"),
        ("--pipeline 1f1b --weights stash", "needs --pipeline ampnet"),
        ("--experts 3", "multiple of the 2 ranks"),
        ("--save-every 2", "needs --checkpoint"),
        ("--microbatches 1000000000", "--microbatches 1000000000 .*--batch 8.*at most 256"),
        ("--pipeline auto --microbatches 257", "--microbatches 257 .*at most 256"),
        ("--timeout 0", "--timeout"),
        ("--timeout 1e300", "timeout must be"),
    ],
)
def test_bad_input_is_named_in_one_line(command, tmp_path, flags, cause):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("hello")
    assert re.fullmatch(f"error: .*{cause}.*", command(flags))


def test_a_sample_cannot_drive_the_terminal(command, monkeypatch):
    monkeypatch.setattr("purescale.cli.quality._generate", lambda *_: "é\x1b[2J\r\n\tx")
    assert command("--ranks 1 --steps 1").endswith("Sample:\né\\x1b[2J\\r\n        x\n")
