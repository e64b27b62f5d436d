"""Cutting trees over ranks, putting them together again, and measuring them where they lie."""

from purescale.sharding.norms import global_norm, norms, vdot
from purescale.sharding.random_like import random_like
from purescale.sharding.shard import shard
from purescale.sharding.unshard import unshard

__all__ = ["global_norm", "norms", "random_like", "shard", "unshard", "vdot"]
