"""GPTQ (Frantar et al., 2022), with a search for each group's scale.

Paper: https://arxiv.org/abs/2210.17323
"""

from compress.formats import Grid, Weight
from compress.solve import Options, Problem, register_method
from compress.solve.masked import round_kept
from compress.solve.sweep import sweep


class GptqOptions(Options):
    scale_search: bool = True


@register_method("gptq", by_row=True, masked=round_kept, recommended=True)
def gptq(problem: Problem, grid: Grid, options: GptqOptions) -> Weight:
    """Rounds column by column, and lets later columns make up for the error."""
    return sweep(problem, grid, scale_search=options.scale_search)
