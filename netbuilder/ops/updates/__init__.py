"""Update rules, and the operators that apply them."""

from netbuilder.ops.updates import adaptive, constraints, descent, modern, rates, yellowfin  # noqa: F401
