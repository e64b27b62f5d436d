"""The private torch names that this package needs, each with its reason."""

import hashlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._functorch import eager_transforms
from torch.autograd import forward_ad
from torch.distributed import distributed_c10d
from torch.utils import _python_dispatch


def new_group(ranks: Sequence[int], name: str, timeout: timedelta) -> Any:
    """A NCCL process group that only its own ranks ask for, and know by `name`.

    torch would name it by how many groups a rank has made or is in, which differs from rank to rank.
    """
    default: Any = dist.group.WORLD
    c10d: Any = distributed_c10d
    kept = default.bound_device_id, c10d._process_group_name
    # torch splits new groups off a default group that has a `device_id`, which needs all of its ranks.
    default.bound_device_id = None
    c10d._process_group_name = lambda *_, **__: hashlib.sha256(name.encode()).hexdigest()[:40]
    try:
        return dist.new_group(list(ranks), timeout, "nccl", use_local_synchronization=True)
    finally:
        default.bound_device_id, c10d._process_group_name = kept


@contextmanager
def shared_forward_ad_level() -> Iterator[None]:
    """Let several threads be inside `torch.func.jvp` at once.

    The outermost jvp opens a forward-mode level for the whole process, and closing it erases every thread's
    tangents. So open it here, and make each jvp believe that it is an inner one.
    """
    with forward_ad.dual_level() if eager_transforms.JVP_NESTING == 0 else nullcontext():
        eager_transforms.JVP_NESTING += 1
        try:
            yield
        finally:
            eager_transforms.JVP_NESTING -= 1


def own_fake_device_guard() -> None:
    """Call it before starting threads that may compile.

    In a CUDA build with no GPU, the first thread to make fake tensors lends the process a device guard. That
    is freed when the thread ends, and its next use is a segmentation fault.
    """
    if torch.version.cuda and not torch.cuda.is_available():
        getattr(torch._C, "_ensureCUDADeviceGuardSet", lambda: None)()


def global_modes() -> tuple[dict[str, bool], Any]:
    """What torch keeps for the process, and each rank needs for itself.

    It notes in globals whether any thread has a dispatch mode, and the stance of the compiler.
    """
    state, compiler = vars(_python_dispatch), sys.modules.get(_COMPILER)
    return {name: state[name] for name in _MODE_FLAGS if name in state}, getattr(compiler, "_stance", None)


def set_global_modes(modes: tuple[dict[str, bool], Any]) -> None:
    module: Any = _python_dispatch
    flags, stance = modes
    vars(module).update(flags)
    if tell_the_compiler := getattr(module, "set_is_in_mode_without_ignore_compile_internals", None):
        tell_the_compiler(flags[_MODE_FLAGS[-1]])
    if hasattr(compiler := sys.modules.get(_COMPILER), "_stance"):
        vars(compiler)["_stance"] = stance or vars(compiler)["DynamoStance"]()


_COMPILER = "torch._dynamo.eval_frame"
_MODE_FLAGS = (
    "_is_in_torch_dispatch_mode",
    "_is_in_non_infra_torch_dispatch_mode",
    "_is_in_any_mode_without_ignore_compile_internals",
)
