"""What `benchmark` returns."""

import statistics
from dataclasses import asdict, dataclass

import numpy

from oversquash_ext._common import Record
from oversquash_ext._common.output import table


def timing(seconds: list[float], peak_bytes: int | None) -> Record:
    """Sums up the calls of one model."""
    return {
        "median_seconds": statistics.median(seconds),
        "quartile_seconds": numpy.quantile(seconds, [0.25, 0.75]).tolist(),
        "calls": len(seconds),
        "peak_bytes": peak_bytes,
    }


@dataclass(frozen=True, repr=False)
class Benchmark:
    """The time and memory of a model before and after a change. It prints as a table.

    Attributes:
        ratio: the median time before the change over that after it. Above 1, the change gains.
        before: the `median_seconds` of a call, the two `quartile_seconds`, the number of `calls`,
            and `peak_bytes`. That is the most tensor memory that a call holds beyond its input
            and the weights, or None on a device other than the CPU and CUDA.
        after: the same for the changed model.
        agrees: whether the outputs, and the gradients if they were timed, are the same up to
            rounding. None if the change makes a layer fully adjacent, so that they must differ.
        difference: the largest relative error, by norm, of an output or of all gradients together.
            None if they were not compared, or differ in shape or in where they are finite.
        set_up: what was timed and where: `backward`, `training`, `device`, `threads`,
            `instruction_set` and `torch`.

    Examples:
        >>> from torch_geometric.nn import GCN
        >>> x, edge_index = torch.randn(100, 16), torch.randint(100, (2, 400))
        >>> result = ox.benchmark(GCN(16, 16, 2), x, edge_index, turns=3, turn_seconds=0)
        >>> result.agrees, result.after["calls"]
        (True, 3)
    """

    ratio: float
    before: Record
    after: Record
    agrees: bool | None
    difference: float | None
    set_up: Record

    def to_dict(self) -> Record:
        """Returns the attributes as plain values.

        Returns:
            A new dict, which `json.dumps` accepts.

        Examples:
            >>> from torch_geometric.nn import GCN
            >>> x, edge_index = torch.randn(100, 16), torch.randint(100, (2, 400))
            >>> list(ox.benchmark(GCN(16, 16, 2), x, edge_index, turn_seconds=0).to_dict())
            ['ratio', 'before', 'after', 'agrees', 'difference', 'set_up']
        """
        return asdict(self)

    def __repr__(self) -> str:
        rows = [["", "median ms", "middle half, ms", "calls", "peak MB"]]
        rows += [["before", *_cells(self.before)], ["after", *_cells(self.after)]]
        return "\n".join([self._heading(), table(rows), self._speed(), self._agreement()])

    def _heading(self) -> str:
        work = "Forward and backward" if self.set_up["backward"] else "Forward"
        mode = "training" if self.set_up["training"] else "evaluation"
        place = "{device}, threads: {threads}, {instruction_set}, torch {torch}"
        return f"{work} in {mode} mode ({place.format(**self.set_up)})"

    def _speed(self) -> str:
        is_faster = self.ratio >= 1
        factor, word = (self.ratio, "faster") if is_faster else (1 / self.ratio, "slower")
        lows, highs = zip(
            *(own["quartile_seconds"] for own in (self.before, self.after)), strict=True
        )
        doubt = ", which is within the spread" if max(lows) <= min(highs) else ""
        return f"The changed model is {factor:.2f} times {word}{doubt}."

    def _agreement(self) -> str:
        if self.agrees is None:
            return "Results are not compared, since a fully-adjacent layer changes them."
        size = "" if self.difference is None else f" (relative difference {self.difference:.0e})"
        return f"Results {'agree' if self.agrees else 'DIFFER'}{size}."


def _cells(found: Record) -> list[str]:
    low, high = (f"{1e3 * seconds:,.2f}" for seconds in found["quartile_seconds"])
    peak = "-" if found["peak_bytes"] is None else f"{found['peak_bytes'] / 1e6:,.2f}"
    return [f"{1e3 * found['median_seconds']:,.2f}", f"{low} to {high}", str(found["calls"]), peak]
