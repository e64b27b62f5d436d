"""A small model with every feature, the ways to train it, and plain PyTorch's verdict on a run."""

from tests.jobs.model import Block, Job, Plan, rows_of
from tests.jobs.referee import Referee
from tests.jobs.rules import optimizer_of
from tests.jobs.training import lay_out, train

__all__ = ["Block", "Job", "Plan", "Referee", "lay_out", "optimizer_of", "rows_of", "train"]
