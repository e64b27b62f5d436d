"""A torch or transformers rate scheduler as a function of the count."""

import operator
import warnings
from copy import deepcopy
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau


class ScheduledRate:
    """It steps a copy of the scheduler as far as it is asked, so there is no state to save."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self._name, optimizer = type(scheduler).__name__, scheduler.optimizer
        if isinstance(scheduler, ReduceLROnPlateau):
            raise TypeError("ReduceLROnPlateau needs a metric. Let it set a tensor, and pass that as lr")
        if getattr(scheduler, "last_epoch", 0) > 0:
            raise ValueError(f"this {self._name} has been stepped. Pass a new one: the state has the count")
        spared: dict[int, Any] = {id(x): x for group in optimizer.param_groups for x in group["params"]}
        self._scheduler = deepcopy(scheduler, spared | {id(optimizer.state): {}})
        self._rates: list[float] = []
        theirs = {*optimizer.defaults, "params", "param_names"}
        self.added = {key: x for key, x in optimizer.param_groups[0].items() if key not in theirs}
        """What the scheduler put into its optimizer's groups, and expects to find in a checkpoint."""
        self._options = self._other_options()
        self._note_rate()

    def __call__(self, count: Any) -> float:
        while len(self._rates) <= operator.index(count):
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # Its optimizer never steps.
                self._scheduler.step()
            self._note_rate()
        return self._rates[int(count)]

    def _note_rate(self) -> None:
        rate, *others = {float(group["lr"]) for group in self._scheduler.optimizer.param_groups}
        if others:
            raise ValueError(f"this {self._name} has several rates. Give each group of a partition its own")
        if self._other_options() != self._options:
            raise ValueError(f"this {self._name} changes the momentum too. Pass cycle_momentum=False to it")
        self._rates.append(rate)

    def _other_options(self) -> list[Any]:
        return [self._scheduler.optimizer.param_groups[0].get(key) for key in ("momentum", "betas")]
