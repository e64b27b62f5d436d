"""The tensor and context axes: split values, which read like whole ones, and the rules that run on them."""

from purescale.spmd import attention, fallback, introspection, views, vocabulary  # noqa: F401  # They add rules.
from purescale.spmd.report import Explanation, explain
from purescale.spmd.rules import rule

__all__ = ["Explanation", "explain", "rule"]
