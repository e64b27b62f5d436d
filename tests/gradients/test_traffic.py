"""What is sent, when it starts, and what is held meanwhile."""

from itertools import accumulate

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import purescale as ps
from purescale.trees.private import count_tensors_on
from purescale.zero import all_gather
from tests.helpers import simulate

BLOCKS, WIDTH = 6, 12
BLOCK_BYTES = 4 * WIDTH * WIDTH


def blocks():
    return {"h": [{"w": torch.randn(WIDTH, WIDTH)} for _ in range(BLOCKS)]}


def make_loss(note=lambda *_: None):
    def loss_fn(params, x):
        x = x.requires_grad_()
        for i, block in enumerate(params["h"]):
            x.register_hook(lambda _, i=i: note("backward ran", i))
            x = torch.nn.functional.linear(x, block["w"]).tanh()
            note("forward ran", i)
        return x.mean()

    return loss_fn


@pytest.mark.each_once
@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("zero", range(4))
def test_bytes_sent_are_the_least_for_the_level(zero, ranks):
    def run(backend):
        params, grad_fn = ps.shard(blocks(), backend, zero=zero), ps.value_and_grad(make_loss(), backend)
        for _ in range(3):
            start = len(backend.record)
            grad_fn(params, torch.randn(2, WIDTH))
            events = backend.record[start:]
            sent = sum(event.bytes for event in events if event.label.startswith(("gather", "reduce")))
            one_pass = BLOCKS * BLOCK_BYTES * (ranks - 1) / ranks
            assert 2 * one_pass <= sent <= (3 if zero == 3 else 2) * one_pass
        # The rest is the count, and the loss with its vote.
        scalars = [
            e.bytes for e in events if e.phase == "start" and not e.label.startswith(("gather", "reduce"))
        ]
        assert len(scalars) == 2
        assert max(scalars) <= 750 * (ranks - 1)

    simulate(run, ranks)


@pytest.mark.parametrize(("zero", "reductions"), [(0, 1), (1, 1), (2, 3), (3, 3)])
def test_levels_0_and_1_reduce_only_after_the_last_microbatch(zero, reductions):
    def run(backend):
        params = ps.shard(blocks(), backend, zero=zero)
        ps.value_and_grad(make_loss(), backend, microbatches=3)(params, torch.randn(3, WIDTH))
        return [(event.phase, event.label) for event in backend.record].count(("start", "reduce h.2.w"))

    assert simulate(run, 2) == [reductions] * 2


@pytest.mark.parametrize("zero", range(4))
def test_communication_overlaps_computation_from_the_first_call(zero):
    def run(backend):
        moments = {}
        loss_fn = make_loss(lambda *what: moments.__setitem__(what, len(backend.record)))
        params, grad_fn = ps.shard(blocks(), backend, zero=zero), ps.value_and_grad(loss_fn, backend)
        for _ in range(2):
            start = len(backend.record)
            grad_fn(params, torch.randn(2, WIDTH))

            def count(phase, label, before, start=start):
                return [(e.phase, e.label) for e in backend.record[start : moments[before]]].count(
                    (phase, label)
                )

            for i in range(2, BLOCKS):
                assert count("start", f"reduce h.{i}.w", ("backward ran", i - 1)) == 1
                if zero == 3:
                    assert count("start", f"gather h.{i}.w", ("forward ran", i - 1)) == 1
                    assert count("wait", f"gather h.{i}.w", ("forward ran", i - 1)) == 0
                    assert count("start", f"gather h.{i - 1}.w", ("backward ran", i)) == 2

    simulate(run, 2)


@pytest.mark.parametrize("options", [{"zero": 3}, {"zero": 1, "offload": True}])
def test_at_most_two_blocks_are_gathered_in_forward_and_backward(options, monkeypatch):
    made, gather = {0: {}, 1: {}}, all_gather.gather

    def watched(space, index, leaf):
        gathered = gather(space, index, leaf)
        made[space.backend.rank][gathered.buffer.data_ptr()] = gathered.buffer.untyped_storage()
        return gathered

    def run(backend):
        live = []
        storages = made[backend.rank].values()
        # The pool also lends these buffers to gradients, so a weight is told by its values.
        is_weight = lambda s: any(torch.equal(torch.Tensor(s)[: w.numel()], w) for w in halves)  # noqa: E731
        loss_fn = make_loss(
            lambda *_: live.append(sum(count_tensors_on(s) and is_weight(s) for s in storages))
        )
        params, grad_fn = ps.shard(tree, backend, **options), ps.value_and_grad(loss_fn, backend)
        for _ in range(2):
            grad_fn(params, torch.randn(2, WIDTH))
        assert not any(map(count_tensors_on, storages))
        return max(live)

    tree = blocks()
    halves = [block["w"].flatten()[: WIDTH * WIDTH // 2] for block in tree["h"]]
    monkeypatch.setattr(all_gather, "gather", watched)
    assert simulate(run, 2)[0] == 2


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.large = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator is torch.ops.aten.empty.memory_format and result.is_cpu:
            self.large += result.nbytes >= BLOCK_BYTES // 2
        return result


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_a_steady_loop_allocates_no_buffers(zero):
    def run(backend):
        params = ps.shard(blocks(), backend, zero=zero)
        grad_fn = ps.value_and_grad(make_loss(), backend, microbatches=2)
        counts = []
        for _ in range(4):
            with Allocations() as allocations:
                grad_fn(params, torch.randn(2, WIDTH))
            counts.append(allocations.large)
        return counts

    first, *_, last = simulate(run, 2)[0]
    assert (first > 0, last) == (True, 0)


def test_frozen_parameters_cost_no_gradient():
    def run(backend):
        params = ps.shard(blocks(), backend, frozen=r"h\.[0-4]")
        _, grads = ps.value_and_grad(make_loss(), backend)(params, torch.randn(2, WIDTH))
        assert {event.label for event in backend.record if event.label.startswith("reduce")} == {
            "reduce h.5.w"
        }
        assert sum(leaf.untyped_storage().nbytes() for leaf in grads.leaves) < BLOCK_BYTES
        assert [bool(block["w"].any()) for block in ps.unshard(grads, backend)["h"]] == [False] * 5 + [True]

    simulate(run, 2)


@pytest.mark.parametrize("zero", range(4))
def test_one_rank_keeps_a_large_gradient_where_autograd_left_it(zero):
    addresses = []

    def loss_fn(params, x):
        params["weight"].register_hook(lambda grad: addresses.append(grad.data_ptr()))
        return torch.nn.functional.linear(x, params["weight"], params["bias"]).mean()

    params = ps.shard({"weight": torch.randn(256, 256), "bias": torch.randn(256)}, None, zero=zero)
    _, grads = ps.value_and_grad(loss_fn)(params, torch.randn(2, 256))
    assert addresses[0] in [leaf.data_ptr() for leaf in grads.leaves]


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_one_block_of_whole_gradients_is_in_flight(zero):
    def run(backend):
        ps.value_and_grad(make_loss(), backend)(ps.shard(blocks(), backend, zero=zero), torch.randn(2, WIDTH))
        reductions = [event.phase for event in backend.record if event.label.startswith("reduce")]
        return max(accumulate(1 if phase == "start" else -1 for phase in reductions))

    assert simulate(run, 2) == [1, 1]
