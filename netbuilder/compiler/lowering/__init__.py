"""How each primitive that is not element-wise becomes rows. Importing a module registers its lowerings."""

from netbuilder.compiler.lowering import assembly, control, convolution, matmul, rows, scans, sparse_updates  # noqa: F401
