"""Ways to hold rows. Each has `hold(x)`, which makes a batch of a matrix, and `read(batch)`, its inverse."""

from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import optree
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_packed_sequence

Pair = namedtuple("Pair", ["x", "scale"])


@dataclass(slots=True, frozen=True)
class Slotted:
    x: object
    name: str = "rows"


class Plain:
    def __new__(cls, x):
        return super().__new__(cls)

    def __init__(self, x):
        self._x = x

    def get(self):
        return self._x


@optree.dataclasses.dataclass(namespace="holders")
class Registered:
    x: object


class Table:
    """Cut as a data frame is: by slicing it, whatever is inside."""

    def __init__(self, columns):
        self._columns = columns

    @property
    def shape(self):
        return self._columns.shape[::-1]

    def __getitem__(self, rows):
        return Table(self._columns[:, rows])

    def __array__(self, dtype=None, copy=None):
        return self._columns.T


def with_tails(x):
    """Each row as a sequence, followed by as many zeros as its first value says."""
    return [torch.cat([row, row.new_zeros(int(row[0].abs() * 10) % 4)])[:, None] for row in x]


def packed(x):
    if not len(x):
        return PackedSequence(x.new_zeros(0, 1), torch.zeros(0, dtype=torch.int64))
    return pack_sequence(with_tails(x), enforce_sorted=False)


def jagged(x):
    tails = with_tails(x)
    offsets = torch.tensor([0, *map(len, tails)]).cumsum(0)
    values = torch.cat([x.new_zeros(0, 1), *tails])
    return tuple(torch.nested.nested_tensor_from_jagged(v, offsets) for v in (2 * values, values))


def unjagged(pair):
    difference = pair[0] - pair[1]  # Only those with the same offsets can be combined.
    return difference.values()[difference.offsets()[:-1, None] + torch.arange(3, device=difference.device), 0]


WRAPPERS = {
    "dict": (lambda x: {"x": x, "n": 3}, lambda b: b["x"]),
    "list": (lambda x: [x, None], lambda b: b[0]),
    "tuple": (lambda x: ("rows", x, 0.5, None, 1, 2, 3, 4, 5), lambda b: b[1]),
    "namedtuple": (lambda x: Pair(x, torch.tensor(2.0)), lambda b: b.x),
    "OrderedDict": (lambda x: OrderedDict(x=x), lambda b: b["x"]),
    "defaultdict": (lambda x: defaultdict(int, x=x), lambda b: b["x"]),
    "UserDict": (lambda x: UserDict(x=x), lambda b: b["x"]),
    "MappingProxyType": (lambda x: MappingProxyType({"x": x}), lambda b: b["x"]),
    "SimpleNamespace": (lambda x: SimpleNamespace(x=x), lambda b: b.x),
    "slots": (Slotted, lambda b: b.x),
    "object": (Plain, Plain.get),
    "optree namespace": (Registered, lambda b: b.x),
}
ARRAYS = {
    "tensor": (lambda x: x, lambda x: x),
    "numpy": (lambda x: x.numpy()[:, ::-1], lambda x: torch.tensor(np.array(x.tolist())).flip(1)),
    "strings": (lambda x: x.numpy().astype(str), lambda x: torch.from_numpy(x.astype(float))),
    "table": (lambda x: Table(x.numpy().T), lambda x: torch.tensor(np.asarray(x))),
    "sparse": (torch.Tensor.to_sparse, torch.Tensor.to_dense),
    "packed": (packed, lambda x: pad_packed_sequence(x, batch_first=True)[0][:, :3, 0]),
    "jagged": (jagged, unjagged),
}


def nested(array, *wrappers):
    """An array inside the wrappers, from the inside out."""
    layers = [ARRAYS[array], *map(WRAPPERS.get, wrappers)]

    def hold(x):
        for wrap, _ in layers:
            x = wrap(x)
        return x

    def read(batch):
        for _, unwrap in reversed(layers):
            batch = unwrap(batch)
        return batch

    return hold, read
