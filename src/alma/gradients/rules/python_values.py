"""Operators through which the data reaches Python, or decides the shape of a tensor."""

from alma.gradients.rules.rounding import number_margin
from alma.gradients.rules.rule import Arguments, Rule


def _always(call: Arguments) -> bool:
    return True


RULES = [
    Rule(("numpy", "array"), margin=number_margin, exports=True),
    Rule(("item", "tolist"), margin=number_margin, exports=True, steers=_always),
    Rule(("truth",), steers=_always),
    Rule(("nonzero", "argwhere", "masked_select"), steers=_always),
]
