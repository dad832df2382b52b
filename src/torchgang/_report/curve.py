"""Any number of points, kept as few enough to draw."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_MOST_STRETCHES = 300
_LARGEST = 1e300  # so that a difference of two stays finite

Point = tuple[float, float]


@dataclass
class _Stretch:
    size: int = 0
    low: Point | None = None
    high: Point | None = None
    broken: bool = False

    def add(self, point: Point | None) -> None:
        if point:
            self.low = point if self.low is None or point[1] < self.low[1] else self.low
            self.high = point if self.high is None or point[1] >= self.high[1] else self.high


class Curve:
    """The lowest and highest of each stretch stay, so that no spike is lost."""

    def __init__(self, points: Iterable[Point] = ()) -> None:
        self.count = self.undrawable = 0
        self.gaps: list[float] = []  # the first and the last place of a value that cannot be drawn
        self._stretches: list[_Stretch] = []
        self._stride = 1
        for point in points:
            self.add(point)

    def add(self, point: Point) -> None:
        if not abs(point[0]) < _LARGEST:
            return
        if not self._stretches or self._stretches[-1].size >= self._stride:
            if len(self._stretches) >= _MOST_STRETCHES:
                self._halve()
            self._stretches.append(_Stretch())
        last = self._stretches[-1]
        last.size, self.count = last.size + 1, self.count + 1
        if abs(point[1]) < _LARGEST:
            last.add(point)
        else:
            last.broken, self.undrawable = True, self.undrawable + 1
            self.gaps = [(self.gaps or point)[0], point[0]]

    def runs(self) -> Iterator[list[Point]]:
        """The parts of the line, between values that cannot be drawn."""
        run: list[Point] = []
        for stretch in self._stretches:
            run += sorted({point for point in (stretch.low, stretch.high) if point})
            if run and (stretch.broken or stretch is self._stretches[-1]):
                yield run
                run = []

    def _halve(self) -> None:
        for kept, gone in zip(self._stretches[::2], self._stretches[1::2], strict=True):
            kept.size, kept.broken = kept.size + gone.size, kept.broken or gone.broken
            kept.add(gone.low)
            kept.add(gone.high)
        self._stretches, self._stride = self._stretches[::2], self._stride * 2
