"""The calls that we make to NCCL, under torch's rules for its streams. gloo carries the bytes.

A group has a stream, which first waits for the caller's. A call keeps its tensors until it is waited for,
which puts the current stream behind it. The simulated engine is what checks the order of calls.
"""

import ctypes
import inspect
from functools import partial, reduce
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from tests.emulated_gpu import report

_COMBINE = [
    (dist.ReduceOp.SUM, torch.add),
    (dist.ReduceOp.MAX, torch.maximum),
    (dist.ReduceOp.MIN, torch.minimum),
]
_streams = WeakKeyDictionary()  # By NCCL group. None until its first call makes its communicator.
_unwaited = set()
_note_access = None


def memory_of(tensor):
    """Its bytes, out of the checker's sight."""
    if not tensor.numel():
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(
        (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()), dtype=torch.uint8
    )


class Work:
    def __init__(self, group, reads, writes):
        self.tensors, self.steps = [*reads, *writes], []
        if group not in _streams:
            raise RuntimeError("A GPU tensor was given to a group that does not use NCCL")
        for tensor in self.tensors:
            if not tensor.is_cuda or not tensor.is_contiguous() or tensor.dtype == torch.int16:
                raise ValueError(f"NCCL takes no {tensor.dtype} on {tensor.device} with {tensor.stride()=}")
            if tensor.device.index != torch.cuda.current_device():
                report(f"NCCL was given a tensor on {tensor.device}, which is not the current GPU")
        stream = _streams[group] = _streams[group] or _connect(group)
        stream.wait_stream(torch.cuda.current_stream())
        with stream:
            for tensors, is_written in (reads, False), (writes, True):
                for tensor in tensors:
                    _note_access(tensor.data_ptr(), tensor.nbytes, is_written)
        self.ended = stream.record_event()
        _unwaited.add(self)

    def wait(self):
        while self.steps:
            self.steps.pop(0)()
        torch.cuda.current_stream().wait_event(self.ended)
        self.tensors = []
        _unwaited.discard(self)


def count_unwaited():
    """The calls that still keep their tensors."""
    return len(_unwaited)


def _connect(group):
    """It needs all the group's ranks, also for a send."""
    mine = torch.tensor([int(torch.cuda.get_device_properties().uuid.removeprefix("GPU-"))], device="cpu")
    gpus = [torch.empty_like(mine) for _ in range(group.size())]
    group.allgather([gpus], [mine]).wait()
    if len(set(map(int, gpus))) < len(gpus):
        raise RuntimeError("NCCL error: Duplicate GPU detected")
    return torch.cuda.Stream(priority=-1)


def collective(group, out, x, result_of):
    """`out` becomes `result_of` all ranks' `x`."""
    work, mine = Work(group, [x], [out]), memory_of(x).clone()
    everyone = [torch.empty_like(mine) for _ in range(group.size())]

    def deliver():
        result = result_of([part.view(x.dtype) for part in everyone])
        memory_of(out).copy_(result.view(torch.uint8).view(out.nbytes))

    work.steps += [group.allgather([everyone], [mine]).wait, deliver] if x.numel() else []
    return work


def combined(op, parts):
    return reduce(next(combine for known, combine in _COMBINE if op == known), parts)


def all_reduce(group, tensor, op, **_):
    return collective(group, tensor, tensor, partial(combined, op))


def all_gather_single(group, output_tensor, input_tensor, **_):
    return collective(group, output_tensor, input_tensor, torch.cat)


def reduce_scatter_single(group, output, input, op, **_):
    return collective(group, output, input, lambda parts: combined(op, parts).chunk(len(parts))[group.rank()])


def broadcast(group, tensor, src, group_src, **_):
    source = dist.get_group_rank(group, src) if group_src is None else group_src
    return collective(group, tensor, tensor, lambda parts: parts[source])


def batch_isend_irecv(batch):
    group, tensors = batch[0].group, [op.tensor for op in batch]
    is_send = [op.op is dist.isend for op in batch]
    work = Work(
        group, *([x for x, sends in zip(tensors, is_send, strict=True) if sends == way] for way in (1, 0))
    )
    for op, sends in zip(batch, is_send, strict=True):
        work.steps.append(
            (group.send if sends else group.recv)([memory_of(op.tensor)], op.group_peer, 0).wait
        )
    return [work]


def _on_gpus(real, emulated):
    def call(*args, **kwargs):
        arguments = signature.bind(*args, **kwargs)
        if not arguments.args[0].is_cuda:
            return real(*args, **kwargs)
        arguments.apply_defaults()
        given = arguments.arguments
        work = emulated(**given | {"group": given["group"] or dist.group.WORLD})
        return work if given["async_op"] else work.wait()

    signature = inspect.signature(real)
    return call


def install(library):
    global _note_access
    _note_access = library.note_access
    _note_access.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool
    real = dict(vars(dist))

    def init_process_group(backend=None, *args, device_id=None, **kwargs):
        real["init_process_group"]("gloo", *args, **kwargs)
        dist.group.WORLD.bound_device_id = device_id
        if "nccl" in (backend or "nccl"):
            _streams[dist.group.WORLD] = None

    def new_group(ranks=None, timeout=None, backend=None, **kwargs):
        group = real["new_group"](ranks, timeout, "gloo", **kwargs)
        if backend == "nccl" and isinstance(group, dist.ProcessGroup):
            _streams[group] = None
        return group

    dist.is_nccl_available = lambda: True
    dist.init_process_group, dist.new_group = init_process_group, new_group
    dist.get_backend_config = lambda: "cpu:gloo,cuda:" + ("nccl" if dist.group.WORLD in _streams else "gloo")
    dist.batch_isend_irecv = lambda batch: (
        batch_isend_irecv if batch[0].tensor.is_cuda else real["batch_isend_irecv"]
    )(batch)
    for emulated in all_reduce, all_gather_single, reduce_scatter_single, broadcast:
        setattr(dist, emulated.__name__, _on_gpus(real[emulated.__name__], emulated))
