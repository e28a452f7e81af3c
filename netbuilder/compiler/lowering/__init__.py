"""How each primitive that is not element-wise becomes rows. Importing a module registers its lowerings."""

from netbuilder.compiler.lowering import (  # noqa: F401
    assembly,
    attention,
    control,
    convolution,
    integers,
    matmul,
    rows,
    scans,
    small_tables,
    sparse_updates,
)
