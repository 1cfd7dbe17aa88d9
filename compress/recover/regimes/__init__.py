"""Methods that change how the whole model is trained, one to a file."""

from transformers import PreTrainedModel

from compress.models.modules.nesting import Nesting
from compress.recipe import Recover
from compress.recover.regime import Regime
from compress.recover.regimes.freezing import Freezing
from compress.recover.regimes.late_rounding import LateRounding
from compress.recover.regimes.rate_penalty import RatePenalty
from compress.recover.regimes.sampled_widths import SampledWidths


def regimes_for(step: Recover, model: PreTrainedModel) -> list[Regime]:
    """Those that the step asks for, and that the model needs."""
    regimes: list[Regime] = []
    if step.frozen:
        regimes.append(Freezing(step.frozen))
    if step.unrounded:
        regimes.append(LateRounding(step.unrounded))
    if step.rate_penalty:
        regimes.append(RatePenalty(step.rate_penalty))
    if nesting := Nesting.of(model.config):
        regimes.append(SampledWidths(model, nesting))
    return regimes
