"""Take each family through loading, each axis and saving, against transformers in one process.

`python -m tests.real_models.walk` writes the table of docs/huggingface.md; `--steps` reruns only some steps.
Given families, it only prints.
"""

import argparse
import copy
import re
import sys
import tempfile
import traceback
from collections import defaultdict
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file
from torch.testing import assert_close

import purescale as ps
from tests.real_models.families import FAMILIES
from tests.real_models.training import assert_same, rows, simulate

PAGE = Path(__file__).parents[2] / "docs" / "huggingface.md"
TABLE = re.compile(r"(?<=<!-- families -->\n).*?(?=<!-- /families -->)", re.DOTALL)
EXPERTS = r".*\.experts"


def without_noise(model):
    """Training mode, but for the modules that draw or take statistics."""
    for module in model.train().modules():
        for name, value in vars(module).items():
            if re.fullmatch(r"p|drop_prob|(?!layerdrop).*dropout.*", name) and isinstance(value, float):
                setattr(module, name, 0.0)
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eval()
    return model


class Walk:
    """One family's saved folder, and what transformers makes of it. Each step raises if ours differs."""

    def __init__(self, name, folder):
        self.family, self.folder = FAMILIES[name], Path(folder, "saved")
        (built := self.family.build()).save_pretrained(self.folder)
        self.cls, self.batch = getattr(hf, self.family.cls), self.family.batch()
        self.plain = self.cls.from_pretrained(self.folder)
        for path, parameter in built.named_parameters():  # from_pretrained thaws what the class froze.
            self.plain.get_parameter(path).requires_grad_(parameter.requires_grad)
        self.has_experts = any(re.fullmatch(EXPERTS, path) for path, _ in self.plain.named_modules())

    def expected(self, model, loss):
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        grads = torch.autograd.grad(loss, list(trainable.values()), materialize_grads=True)
        return {"loss": {"loss": loss.detach()}, "grads": dict(zip(trainable, grads, strict=True))}

    def require(self, found, expected):
        loss, grads = found
        grads = {name: grads[name] for name in expected["grads"]}
        assert_same({"loss": {"loss": loss}, "grads": grads}, expected, 1e-3)

    def load(self):
        def run(backend):
            apply, params = ps.from_pretrained(self.folder, backend)
            return apply.bind(ps.unshard(params, backend))

        model = simulate(run)[1]
        assert_close(model.state_dict(), self.plain.state_dict(), rtol=0, atol=0)
        assert_close(dict(model.named_buffers()), dict(self.plain.named_buffers()))
        assert dict(model.named_parameters()).keys() == dict(self.plain.named_parameters()).keys()
        if model.can_generate():
            assert model.generation_config == self.plain.generation_config

    def level_3(self, axes=None, **options):
        def run(backend):
            mesh = backend.mesh(**axes) if axes else backend
            apply, params = ps.from_pretrained(self.folder, mesh, zero=3, **options)
            grad_fn = ps.value_and_grad(lambda params, batch: apply(params, **batch).loss, mesh)
            loss, grads = grad_fn(params, rows(self.batch, backend.rank, backend.size))
            return loss, ps.unshard(grads, mesh)

        found = simulate(run, ranks=torch.Size((axes or {"data": 2}).values()).numel())[0]
        self.require(found, self.expected(self.plain, self.plain(**self.batch).loss))

    def experts(self):
        if self.has_experts:
            self.level_3({"expert": 2}, experts=EXPERTS)

    def split_along(self, axis):
        """The greater share of the weights that a rank of two holds, and what was gathered."""

        def run(backend):
            mesh, results = backend.mesh(**{axis: 2}), []
            apply, params = ps.from_pretrained(self.folder, mesh)
            grad_fn = ps.value_and_grad(lambda params, batch: apply(params, **batch).loss, mesh)
            explanation = ps.spmd.explain(lambda *x: results.extend(grad_fn(*x)), params, self.batch)
            self.require((results[0], ps.unshard(results[1], mesh)), expected)
            return sum(map(len, params.leaves)), explanation

        expected = self.expected(self.plain, self.plain(**self.batch).loss)
        (held, self.explanation), (other, _) = simulate(run)
        return max(held, other) / self.plain.num_parameters(), self.explanation.fallbacks

    def tensor(self):
        share, fallbacks = self.split_along("tensor")
        return f"{share:.0%}" + ", gathers" * any(x.weight for x in fallbacks)

    def context(self):
        return "gathers" if self.split_along("context")[1] else "yes"

    def pipeline(self):
        """In training mode. A balancing loss cannot span microbatches, so there is one.

        So there is with LayerDrop, where transformers then runs until it has skipped the same layers.
        """
        skips = "layerdrop" in str(self.family.settings)
        count, keys = 1 if self.has_experts or skips else 2, range(4 if skips else 1)
        batch = ps.Microbatches(rows(self.batch, number, count) for number in range(count))

        def run(backend):
            model, init = ps.meta_pretrained(self.folder)
            apply, params = ps.functional(without_noise(model))
            schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=count)
            stages = ps.split(apply, stages=2, example=rows(self.batch, 0, 2))
            pipe = ps.pipeline(stages, lambda output, _: output.loss, schedule, backend)
            params = ps.shard(params, backend, placement=pipe.param_placement, init=init)
            results = [pipe.value_and_grad(params, batch, key=key) for key in keys]
            return [(loss, ps.unshard(grads, backend)) for loss, grads in results]

        model, results = without_noise(copy.deepcopy(self.plain)), simulate(run)[0]
        assert len({float(loss) for loss, _ in results}) > skips
        torch.manual_seed(0)
        for found in results:
            for _ in range(200 if skips else 1):
                expected = self.expected(model, model(**self.batch).loss)
                if all(
                    x.any() == found[1][name].any() for name, x in expected["grads"].items() if x.dim() > 1
                ):
                    break
            self.require(found, expected)

    def save(self):
        out = self.folder.with_name("again")
        simulate(lambda backend: ps.save_pretrained(out, *ps.from_pretrained(self.folder, backend), backend))
        ours, theirs = (load_file(folder / "model.safetensors") for folder in (out, self.folder))
        assert_close({key: ours[key] for key in theirs}, theirs, rtol=0, atol=0)
        assert ours.keys() == theirs.keys()
        assert_close(self.cls.from_pretrained(out).state_dict(), self.plain.state_dict(), rtol=0, atol=0)

    def scratch(self):
        """Each parameter is constant where the model's own is, and otherwise about as wide."""
        torch.manual_seed(0)
        own = self.cls(self.family.config())
        _, params = ps.from_pretrained(self.family.config(), None, cls=self.cls)
        for name, value in ps.unshard(params, None).items():
            theirs = own.get_parameter(name).detach()
            if not torch.allclose(value, theirs):
                assert theirs.numel() < 8 or 0.3 < value.norm() / theirs.norm() < 3, name


TENSOR, CONTEXT = "tensor axis", "context axis"
STEPS = {
    "loads": Walk.load,
    "from scratch": Walk.scratch,
    "level 3": Walk.level_3,
    "expert axis": Walk.experts,
    TENSOR: Walk.tensor,
    CONTEXT: Walk.context,
    "pipeline": Walk.pipeline,
    "saves": Walk.save,
}


def outcome(name, title, walk):
    try:
        return STEPS[title](walk) or "yes"
    except Exception as error:
        cause = error.__cause__ if isinstance(error, ps.CollectiveError) and error.__cause__ else error
        is_refusal = title == "pipeline" and isinstance(cause, ValueError)
        report = (
            f"{cause}\n" if is_refusal else "".join(traceback.format_exception(cause, limit=-3, chain=False))
        )
        print(f"{name}, {title}: {report}", end="", file=sys.stderr)
        return "refused" if is_refusal else "FAILS"


def as_table(results):
    """A row for each kind and result on the context axis. Other steps are named only if they fall short."""
    groups = defaultdict(list)
    for name, steps in results.items():
        others = {title: result for title, result in steps.items() if title not in (TENSOR, CONTEXT)}
        notes = [f"{title}: {result}" for title, result in others.items() if result != "yes"]
        groups[FAMILIES[name].kind, steps[CONTEXT]].append(f"{name} ({'; '.join([steps[TENSOR], *notes])})")
    lines = [f"| {kind} | {context} | {', '.join(names)} |\n" for (kind, context), names in groups.items()]
    return "".join(["| Kind | Context axis | Families (tensor axis) |\n|---|---|---|\n", *lines])


def recorded():
    """The results that the docs' table was made from."""
    results = {}
    for context, names in re.findall(r"\n\| \S+ \| (\w+) \| (.*) \|", TABLE.search(PAGE.read_text())[0]):
        for name, notes in re.findall(r"(\w+) \((.*?)\)", names):
            tensor, *others = notes.split("; ")
            found = {TENSOR: tensor, CONTEXT: context} | dict(note.split(": ") for note in others)
            results[name] = dict.fromkeys(STEPS, "yes") | found
    return results


def main(names, titles):
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    before, results = recorded(), {}
    for name in names or FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            walk = Walk(name, folder)
            results[name] = {x: outcome(name, x, walk) if x in titles else before[name][x] for x in STEPS}
        print(name, results[name], flush=True)
    if not names:
        versions = f"transformers {hf.__version__} and torch {torch.__version__}"
        table = f"\n{as_table(results)}\n`make families`, with {versions}.\n\n"
        PAGE.write_text(TABLE.sub(table, PAGE.read_text()))
    return any("FAILS" in steps.values() for steps in results.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FAMILY")
    parser.add_argument("--steps", dest="titles", nargs="+", choices=STEPS, default=STEPS)
    sys.exit(main(**vars(parser.parse_args())))
