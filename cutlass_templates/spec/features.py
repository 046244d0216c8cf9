"""What a problem may need of a kernel, beyond a dense product with a pointwise epilogue."""

import enum


class Feature(enum.Enum):
    """A template lists those that it supports. Each value ends a refusal: "It cannot ..."."""

    SPARSE = "multiply a sparse B"
    BLOCK_SCALES = "take block scales"
    GROUPS = "take groups"
    REDUCTIONS = "reduce in its epilogue"
    RUN_INPUTS = "take an input by runs of rows"
    HEADS = "work on heads"
    NORM = "normalise A"
    QUANTIZED = "multiply a quantised B"
    SUMS = "add several products"
