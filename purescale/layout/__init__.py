"""Which rank holds which part of which parameter. Nothing here communicates."""

from purescale.layout.sharded import Sharded
from purescale.layout.split import Split

__all__ = ["Sharded", "Split"]
