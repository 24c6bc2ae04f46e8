"""Bounds on a schema, far above real use, so that a runaway file is refused quickly."""

FILE_BYTES = 2 * 1024 * 1024
NESTING = 20
VALUES = 100_000  # counted with every YAML alias written out
LINE_CHARACTERS = 4_000
FORMULA_LINES = 500
FORMULA_DEPTH = 100
NAME_CHARACTERS = 64  # names become parts of file names
INLINED_STEPS = 5_000  # names, numbers, operators and calls in one formula, once its calls are inlined
INLINING_DEPTH = 32
PASSES = 64  # over a row, in one kernel: each pass computes again what it needs
INPUTS = 32  # of one op: each has a gradient of its own
STATES = 16  # of one recurrence
SLICE_STEP = 64  # the gradient of a slice has a loop body for each position within a step
SPLIT_PARTS = 64
PATHS = 400  # the ways in which slices and joins lead to an operand, in a formula and its gradient
COMBINATIONS = 64  # of the choices of one op's params
PRODUCTS = 2  # different calls of `linear` in one op
