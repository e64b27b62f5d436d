"""A module as a pure function of its parameters."""

from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from purescale.modules.checking import checked_buffers, checked_call
from purescale.modules.cloner import Clone, Cloner, Tensors
from purescale.modules.huggingface import for_saving, without_adapters
from purescale.modules.in_graph import TracedModule
from purescale.modules.modes import in_mode
from purescale.modules.private import STATE_DICT_HOOKS
from purescale.modules.runner import Runner
from purescale.modules.weights import value_of
from purescale.trees.params import Params, Precision
from purescale.trees.private import never_compile
from purescale.trees.templates import Opaque

_THREAD_BUFFERS = (
    "Call `output, buffers = apply.with_buffers(params, buffers, ...)`, starting from apply.buffers, "
    "or use apply.with_training(False)"
)


class Apply(Opaque):
    """A module as a function of its parameters, as `functional` returns it.

    Each call runs a new clone of the module, so calls share no state, and threads may make them at once.
    """

    def __init__(self, cloner: Cloner, method: str | None = None) -> None:
        self._cloner, self._method = cloner, method
        self._runner = Runner(cloner, partial(_call, method), cloner.buffers, _THREAD_BUFFERS)
        self._traced = TracedModule(cloner)
        self._derived: dict[str | bool | None, Apply] = {}  # Each has learnt which checks it can skip.

    def __call__(self, params: Tensors, /, *args: Any, **kwargs: Any) -> Any:
        """The module's output with these parameters.

        Raises:
            ValueError: If a parameter is missing, unknown, misshapen or unfilled, or the module makes a
                change that would be lost. For one to a buffer, such as batch norm's, use `with_buffers`.
        """
        return self._run(params, args, kwargs)

    def _run(self, params: Tensors, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and self._method is None:
            return self._traced.call(params, args, kwargs)
        cloner = self._cloner
        return self._runner.run(checked_call(cloner.outline, params, cloner.buffers, (args, kwargs)))

    def with_buffers(
        self, params: Tensors, buffers: Tensors, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, dict[str, Tensor]]:
        """The module's output, and its buffers afterwards. Those that were passed stay as they are."""
        checked_buffers(self._cloner, buffers)
        call = checked_call(self._cloner.outline, params, buffers, (args, kwargs))
        output, after = self._runner.run_with_buffers(call, buffers)
        self._cloner.own_buffers.note_call(buffers, after, id(self))
        return output, after

    @property
    def buffers(self) -> dict[str, Tensor]:
        """The module's buffers by name, persistent or not."""
        return {name: buffer.detach() for name, buffer in self._cloner.buffers.items()}

    def method(self, name: str) -> "Apply":
        """An `apply` that calls this method, such as "generate", or this submodule, such as "encoder"."""
        if name in self._derived:
            return self._derived[name]
        try:
            target = attrgetter(name)(self._cloner.on_meta().root)
        except AttributeError:
            target = None
        if not callable(target):
            raise ValueError(f"{self._class_name} has no method or submodule {name!r}")
        return self._derived.setdefault(name, Apply(self._cloner, name))

    def with_training(self, training: bool) -> "Apply":
        """An `apply` for the module as `module.train(training)` would leave it. This one is unchanged."""
        if (training := bool(training)) not in self._derived:
            self._derived[training] = Apply(in_mode(self._cloner, training), self._method)
        return self._derived[training]

    def without_adapters(self) -> "Apply":
        """An `apply` for a peft model's base, on the same parameters. This one is unchanged."""
        if None not in self._derived:
            self._derived[None] = Apply(without_adapters(self._cloner), self._method)
        return self._derived[None]

    def bind(self, params: Tensors, buffers: Tensors | None = None) -> nn.Module:
        """A new module on these parameters, with its own copy of the buffers.

        Use it to add hooks, to read what a call stores on a submodule, or for `save_pretrained`.
        """
        if buffers is None:
            self._cloner.own_buffers.require_current()
        buffers = self._cloner.buffers if buffers is None else checked_buffers(self._cloner, buffers)
        call = checked_call(self._cloner.outline, params, buffers, ())
        module = call.clone(for_saving(self._cloner), buffers).root
        vars(module).update({name: vars(module)[name].copy() for name in STATE_DICT_HOOKS})
        module.register_state_dict_post_hook(_make_plain)
        return module

    def state_dict(self, params: Tensors, buffers: Tensors | None = None) -> dict[str, Any]:
        """The module's state dict with these whole parameters. It loads with `strict=True`."""
        return self.bind(params, buffers).state_dict()

    def __repr__(self) -> str:
        method = f".{self._method}" if self._method else ""
        return f"Apply({self._class_name}{method})"

    @property
    def _class_name(self) -> str:
        return self._cloner.snapshot.submodules[0].cls.__name__


# After a graph break the call runs eagerly, with its checks. Modules that compile= selects stay compiled.
never_compile(Apply._run)


def cloner_of(apply: Apply) -> Cloner:
    """What a pipeline's stages are cut from."""
    if apply._method is not None:
        raise ValueError(f"split cuts a module's forward, not {apply._method!r}: pass the plain apply")
    return apply._cloner


def precision_of(params: Tensors) -> Precision | None:
    return params.structure.precision if isinstance(params, Params) else None


def _call(method: str | None, clone: Clone, inputs: tuple[Any, Any]) -> Any:
    args, kwargs = inputs
    output = (clone.root if method is None else attrgetter(method)(clone.root))(*args, **kwargs)
    if method is not None and isinstance(output, AbstractContextManager):
        raise ValueError(
            f"{method!r} gives a context, which would act only on this call's clone of the module. "
            f"Make an apply inside it: `with module.{method}(): other, _ = ps.functional(module)`"
        )
    return output


def _make_plain(_: nn.Module, state: dict[str, Any], *__: object) -> None:
    state.update({name: value_of(value) for name, value in state.items()})
