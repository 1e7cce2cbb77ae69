"""The intermediate representation: the graph that a conversion rewrites, and kqat's operators.

node.py: `Node` and `Graph`, the flat graph that every pass reads and writes.
ops.py: One `Op` record for each operator: how to compute it, and what its integer form is.
program.py: `Program`, a list of operators that is saved with a layer as data.
inlining.py: Compiles the graph's arithmetic on weights and shapes into such programs.
axes.py: Moves the channel axis, for layers that have their channels first.
names.py: Hands out unique names for layers and tensors.
"""

# What other packages use.
# ruff: noqa: F401
from kqat.ir.inlining import compile_program, dependencies, is_stored, variables
from kqat.ir.names import Names
from kqat.ir.node import (
    Alone,
    Call,
    Graph,
    Node,
    Scope,
    computed,
    constant,
    dtype_name,
    post_order,
    with_constant,
)
from kqat.ir.ops import DROPOUT_MASK, MASKED_LOGIT, OPS, Op, Placement, op_named
from kqat.ir.program import Instruction, Program, apply
