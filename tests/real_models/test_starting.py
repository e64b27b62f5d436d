"""Meta starts, and adapters on frozen weights."""

import optree
import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

import purescale as ps
from tests.helpers import swept
from tests.real_models import zoo
from tests.real_models.training import assert_same, in_one_process, on_ranks, prepare, simulate, with_values


def on_meta(build):
    with ps.meta_parameters():
        return build()


@pytest.mark.parametrize("name", ["gpt2", "t5", "llama", "resnet"])
def test_a_meta_start_from_saved_files_trains_like_the_saved_model(name, tmp_path):
    case = zoo.SMALL[name]
    module, values = prepare(case)
    if name == "resnet":
        case.loss(module, case.batch())
    with_values(module, values).save_pretrained(tmp_path, max_shard_size="20KB")
    init, empty = ps.from_safetensors(tmp_path), on_meta(case.build)
    empty.load_state_dict(init.read_buffers(empty), strict=False)
    actual = simulate(on_ranks, case, empty, ps.functional(empty)[1], init=init)[0]
    assert_same(actual, in_one_process(case, module, values), 1e-5)


@pytest.mark.parametrize("name", [swept("distilbert/distilgpt2"), "google-t5/t5-small"])
def test_hub_files_give_what_from_pretrained_gives(name):
    cls, folder = zoo.HUB[name][0], zoo.download(name)
    apply, params = ps.functional(on_meta(lambda: cls(hf.AutoConfig.from_pretrained(folder))))

    def load(backend):
        return ps.unshard(ps.shard(params, backend, init=ps.from_safetensors(folder)), backend, to_rank=0)

    loaded, expected = apply.state_dict(simulate(load)[0]), cls.from_pretrained(folder).state_dict()
    assert list(loaded) == list(expected)
    assert all(loaded[key].equal(expected[key]) for key in expected)


def test_a_base_models_file_fills_a_model_with_a_tied_head(tmp_path):
    module = zoo.gpt2()
    module.transformer.save_pretrained(tmp_path)
    apply, params = ps.functional(on_meta(zoo.gpt2))
    whole = ps.unshard(ps.shard(params, None, init=ps.from_safetensors(tmp_path)), None)
    assert_close(apply.state_dict(whole), module.state_dict(), rtol=0, atol=0)


def test_a_random_start_does_not_depend_on_the_ranks():
    apply, params = ps.functional(on_meta(zoo.t5))

    def normal(path, meta, generator):
        return torch.randn(meta.shape, dtype=meta.dtype, generator=generator)

    def start(backend):
        return apply.state_dict(ps.unshard(ps.shard(params, backend, init=normal), backend))

    one, five = simulate(start, ranks=1)[0], simulate(start, ranks=5)[4]
    assert_close(five, one, rtol=0, atol=0)
    assert one["lm_head.weight"].data_ptr() == one["shared.weight"].data_ptr()


def test_what_a_meta_start_leaves_unfilled_is_named():
    with torch.device("meta"):
        apply, params = ps.functional(zoo.llama())
    with pytest.raises(ValueError, match=r"'model\.embed_tokens\.weight' is on the meta device"):
        ps.shard(params, None)
    whole = ps.unshard(ps.shard(params, None, init=lambda _, meta, __: torch.ones(meta.shape)), None)
    with pytest.raises(ValueError, match=r"'model\.rotary_emb\.inv_freq' is on the meta device"):
        apply(whole, zoo.padded_tokens()["ids"])


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 2, bias=False, dtype=torch.float64)
        self.up = nn.Linear(2, base.out_features, bias=False, dtype=torch.float64)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def llama_with_adapters():
    module = zoo.llama().requires_grad_(False)
    for layer in module.model.layers:
        layer.self_attn.v_proj = Adapted(layer.self_attn.v_proj)
    return module


@pytest.mark.parametrize("options", [{"zero": 0}, {"zero": 2}, {"zero": 3}, {"offload": True}], ids=str)
def test_lora_trains_only_the_adapters(options):
    case = zoo.SMALL["llama"]._replace(build=llama_with_adapters)
    module, values = prepare(case)
    actual = simulate(on_ranks, case, module, values, remat=case.blocks, **options)[0]
    assert_same(actual, in_one_process(case, module, values), 1e-5)
    moved = {name for name in values if not actual["state"][name].equal(values[name])}
    assert moved == {name for name, parameter in module.named_parameters() if parameter.requires_grad}


def test_frozen_weights_cost_no_optimizer_memory():
    module = llama_with_adapters()

    def state_size(backend):
        state = ps.optim.adamw(1e-3).init(ps.shard(ps.functional(module)[1], backend))
        return sum(leaf.numel() for leaf in optree.tree_leaves(state) if leaf.dim())

    assert sum(simulate(state_size)) == 2 * sum(p.numel() for p in module.parameters() if p.requires_grad)


@pytest.mark.parametrize("name", ["t5", "llama"])
def test_recomputing_leaves_no_trace_in_the_saved_config(name, tmp_path):
    module = zoo.SMALL[name].build()
    apply, params = ps.functional(module, remat=zoo.SMALL[name].blocks)
    apply.bind(params).save_pretrained(tmp_path)
    assert hf.AutoConfig.from_pretrained(tmp_path).use_cache
