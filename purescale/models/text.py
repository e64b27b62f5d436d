"""Text as bytes, and batches of it that depend on nothing but a seed and a step."""

import os
from dataclasses import dataclass
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor

MAX_BYTES = 2**30
HELD_OUT_SHARE = 10
# Any bytes can be learnt, so a run on one of these would look healthy and learn nothing of the text.
_NOT_PLAIN_TEXT = {
    (b"\xff\xfe", b"\xfe\xff"): "UTF-16 or UTF-32 text: save it as UTF-8",
    (b"\x1f\x8b",): "compressed with gzip: unpack it",
    (b"BZh91AY",): "compressed with bzip2: unpack it",
    (b"\xfd7zXZ",): "compressed with xz: unpack it",
    (b"\x28\xb5\x2f\xfd",): "compressed with zstd: unpack it",
    (b"PK\x03\x04",): "a zip archive or an office document: unpack it, or save it as plain text",
    (b"PAR1\x15",): "a Parquet table: write its text to a plain file",
    (b"%PDF-",): "a PDF: save it as plain text",
}


@dataclass(frozen=True)
class Text:
    """Bytes to train on, and others held out, read in rows of `length` tokens. Get one from `read_text`.

    A batch is `{"input", "target"}`: int64 tensors (rows, length), the target one byte ahead.
    """

    training: Tensor
    held_out: Tensor
    length: int

    def batch(self, rows: int, *, seed: int, step: int) -> dict[str, Tensor]:
        """Random rows of the training bytes: the same on every rank, and in every run."""
        generator = np.random.default_rng([step, seed])
        starts = generator.integers(len(self.training) - self.length, size=rows)
        return _batch(self.training.unfold(0, self.length + 1, 1)[torch.from_numpy(starts)])

    def held_out_batch(self, max_rows: int) -> dict[str, Tensor]:
        """Up to `max_rows` rows, spread evenly over the held-out bytes, with no target twice."""
        stride = max(self.length, (len(self.held_out) - 1) // max_rows)
        return _batch(self.held_out.unfold(0, self.length + 1, stride)[:max_rows])


def read_text(path: str | os.PathLike[str] | None = None, *, length: int) -> Text:
    """Read a file as bytes, and hold out its last tenth. By default, read the English that ships with Python.

    A UTF-8 byte order mark is dropped, and line ends become "\\n". Refuses UTF-16, compressed files, PDF,
    Parquet, a file over 1 GiB, and one too short to hold out a row of `length` tokens.
    """
    if length < 1:
        raise ValueError(f"A row's length must be at least 1, not {length}.")
    data = "".join(topics.values()).encode() if path is None else _read(path)
    needed = HELD_OUT_SHARE * (length + 1)
    if len(data) < needed:
        size = f"has only {len(data)} bytes" if data else "is empty"
        raise ValueError(
            f"{path or 'The built-in text'} {size}, and is too short for rows of {length} tokens: "
            f"give at least {needed} bytes, or shorter rows."
        )
    tokens = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    cut = len(tokens) - len(tokens) // HELD_OUT_SHARE
    return Text(tokens[:cut].clone(), tokens[cut:].clone(), length)


def _read(path: str | os.PathLike[str]) -> bytes:
    if os.path.getsize(path) > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES:,} bytes: train on a part of it.")
    # Bytes that are not UTF-8 pass through unchanged: the model learns bytes.
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        data = file.read(MAX_BYTES).encode(errors="surrogateescape")
    for starts, problem in _NOT_PLAIN_TEXT.items():
        if data.startswith(starts):
            raise ValueError(f"{path} is {problem}.")
    return data


def _batch(rows: Tensor) -> dict[str, Tensor]:
    return {"input": rows[:, :-1].long(), "target": rows[:, 1:].long()}
