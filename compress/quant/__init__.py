"""Quantizers, one file each. Importing a file registers its method."""

from compress.quant import (  # noqa: F401
    arcquant,
    awq,
    comet,
    crossquant,
    dgq,
    finequant,
    flexq,
    gptq,
    rtn,
    smoothquant,
    squeezellm,
    trellis,
)
