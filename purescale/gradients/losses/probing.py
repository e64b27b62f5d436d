"""What autograd's graph cannot show of a scalar, and further calls of the loss do."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from purescale.gradients.losses.counts import means_of, without_count
from purescale.gradients.losses.origins import NUMBER, Origin, Term

Traced = Callable[..., list[Term]]
"""Gives the terms in a `Rerun` with a `variation`, on each row so many `times`. No terms, if that fails."""
_FOLLOWS_ROWS = "the loss has a factor, such as len(x), or a sum that grows or shrinks with the rows"
_LOST_ROWS = "the loss ends in a mean that is not over the rows, which an earlier reduction has pooled"


class Findings(NamedTuple):
    """They hold for every scalar of one form."""

    refused: Term | None = None
    """A term that has no count. A mean times `len(x)` is a sum, and looks like a mean times 4."""
    hides_terms: bool = False
    """Whether it also has terms that read the rows and have no gradient."""
    penalties: frozenset[int] = frozenset()
    """The places of means that look as if they read rows, and read only weights and constants."""
    has_mean_per_row: bool = False


def probe(terms: Sequence[Term], traced: Traced, rows: int, may_mix_rows: bool) -> Findings:
    """With each row twice, a right loss has the same terms and factors, and its means twice their counts."""
    twice = traced(times=2) if rows else []
    problem = _FOLLOWS_ROWS if _follows_rows(terms, twice, rows, traced) else None
    if problem := problem or (None if may_mix_rows else _problem_inside(twice, traced)):
        return Findings(Term("mean", Origin.ROWS, problem=problem))
    penalties, has_mean_per_row = _penalties(terms, twice), False
    seen = twice or traced()  # A loss need not take other rows.
    if len(means_of(twice)) >= 2 * len(means_of(terms)) > 0:
        seen = traced()
        has_mean_per_row = len(means_of(twice)) > len(means_of(seen))
    has_more = len(seen) - len(_numbers(seen)) > len(terms) - len(_numbers(terms))
    has_more &= _reading_rows(seen) > _reading_rows(terms) - len(penalties)
    # A number that changes with what `.item()` gives is no constant.
    hides_terms = has_more or (bool(_numbers(seen)) and _numbers(traced(variation=0)) != _numbers(traced()))
    return Findings(hides_terms=hides_terms, penalties=penalties, has_mean_per_row=has_mean_per_row)


def compare_with_rerun(shown: Sequence[Term], traced: Traced) -> Findings:
    """For a scalar that was compiled or has no graph."""
    if refused := without_count(terms := traced()):
        return Findings(Term(refused.name, Origin.ROWS))
    return Findings(hides_terms=bool(shown or _reading_rows(terms)) and form_of(terms) != form_of(shown))


def has_unsure_counts(terms: Sequence[Term], traced: Traced) -> bool:
    """Whether those of a rerun depend on its draws, or on other ranks."""
    return any(_counts(traced(variation=key)) not in (_counts(terms), []) for key in range(3))


def form_of(terms: Sequence[Term]) -> tuple[object, ...]:
    return tuple((term.name, len(term.factors), term.origin) for term in terms)


def _penalties(terms: Sequence[Term], twice: Sequence[Term]) -> frozenset[int]:
    """The means that a trace finds no rows behind, and whose counts stay as they were on more rows."""
    means = [term for term in twice if term.count is not None]
    shown = {place: term for place, term in enumerate(terms) if term.count is not None}
    if len(shown) != len(means) or not _reading_rows(means):
        return frozenset()
    pairs = zip(shown.items(), means, strict=True)
    return frozenset(at for (at, x), y in pairs if y.origin < x.origin == Origin.ROWS and y.count == x.count)


def _follows_rows(terms: Sequence[Term], twice: Sequence[Term], rows: int, traced: Traced) -> bool:
    if any(x.name in ("mul", "div") and x.count is None and x.origin is Origin.ROWS for x in twice):
        return _may_count_rows(means_of(terms), rows)  # In a trace, a factor that reads rows hides its mean.
    if not means_of(twice) or not _differ_in_scale(terms, twice):
        return False
    # A trace does not look as deep into a penalty as the graph does, and a factor may change in each call.
    once = traced()
    return bool(once) and _differ_in_scale(once, twice) and not _differ_in_scale(once, traced())


def _problem_inside(twice: Sequence[Term], traced: Traced) -> str | None:
    """What keeps one of the means from being that of a value for each row."""
    if (uncounted := without_count(twice)) and uncounted.name == "mean":
        return _LOST_ROWS
    if not any(any(mean.inside) for mean in means_of(twice)) or not means_of(once := traced()):
        return None
    before, after = means_of(once), means_of(twice)
    for x, y in zip(before, after, strict=True) if len(before) == len(after) else ():
        if x.count and x.count == y.count and y.inside.pooled - x.inside.pooled:
            return _LOST_ROWS
    # A factor may also be drawn, or change in each call.
    follows_rows = _inner_factors(twice) != _inner_factors(once) == _inner_factors(traced(variation=0))
    return _FOLLOWS_ROWS if follows_rows else None


def _inner_factors(terms: Sequence[Term]) -> set[float]:
    return {float(x) for mean in means_of(terms) for x in mean.inside.factors}


def _may_count_rows(means: Sequence[Term], rows: int) -> bool:
    """Whether there could be a mean for each row, or a factor could count rows or elements."""
    factors = ((abs(float(x)), mean) for mean in means for x in mean.factors if x != -1)
    sizes = [(max(size, 1 / size), mean) for size, mean in factors if 0 < size < math.inf]
    return len(means) >= rows or any(
        math.isclose(size, n, rel_tol=1e-6)
        for size, mean in sizes
        for n in (round(size / rows) * rows, float(mean.count or 0))
    )


def _differ_in_scale(before: Sequence[Term], after: Sequence[Term]) -> bool:
    """A sum that all ranks share may be divided by the number of their rows."""
    old, new = (
        [_scale(x) for x in terms if x.count is not None or x.origin is not Origin.STATISTIC]
        for terms in (before, after)
    )
    pairs = zip(old, new, strict=True) if len(old) == len(new) else [(sum(old), sum(new))]
    return not all(math.isclose(*pair, rel_tol=1e-5) for pair in pairs)


def _scale(term: Term) -> float:
    """It reads the factors, so it is not for a steady step."""
    return abs(math.prod(map(float, term.factors)))


def _numbers(terms: Sequence[Term]) -> list[float]:
    return [_scale(term) for term in terms if term.name == NUMBER]


def _counts(terms: Sequence[Term]) -> list[float]:
    return [float(term.count or 0) for term in means_of(terms)]


def _reading_rows(terms: Sequence[Term]) -> int:
    return sum(term.origin is Origin.ROWS for term in terms)
