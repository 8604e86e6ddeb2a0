"""The tools that kernels are written with: a target, an IR builder, vector arithmetic and a compiler."""
