"""What the rest of the package must know of a value that is split over the tensor and context axes."""

from typing import Any, TypeVar, cast

from torch import Tensor
from torch.overrides import handle_torch_function

from purescale.trees.templates import Survey

T = TypeVar("T")


class SplitValue(Tensor):
    """It reads like the whole tensor, and holds one rank's part. `spmd` makes them."""

    @property
    def weight_path(self) -> str | None:
        """That of the weight which it is, or is a view of."""
        raise NotImplementedError


def whole(x: T) -> T:
    """A split value as a plain tensor, and anything else as it is. The ranks that share it all call this."""
    return handle_torch_function(cast(Any, whole), [x], x) if isinstance(x, SplitValue) else x


def with_whole_values(tree: T) -> T:
    """The same for all that lie in containers or objects of any type."""
    survey = Survey(tree, lambda x: isinstance(x, SplitValue), opens=lambda x: not isinstance(x, Tensor))
    return survey.map(whole) if survey.holes else tree
