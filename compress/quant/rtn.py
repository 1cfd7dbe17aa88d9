"""Round-to-nearest (RTN), which needs no calibration data."""

from compress.formats import Grid, Weight
from compress.solve import Options, Problem, register_method
from compress.solve.masked import round_kept
from compress.solve.search import nearest


class RtnOptions(Options):
    scale_search: bool = True


@register_method("rtn", needs_data=False, by_row=True, masked=round_kept, recommended=True)
def rtn(problem: Problem, grid: Grid, options: RtnOptions) -> Weight:
    """Rounds each weight to its nearest level."""
    return nearest(problem, grid, scale_search=options.scale_search)
