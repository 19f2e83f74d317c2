"""The primitive ops, one record each."""

# ruff: noqa: F401, F403
from lstmc.ir.op import BUILT_IN, OPS, Kind, Op, Precision, lookup
from lstmc.ir.ops.control import (
    CALL,
    CHECK,
    ERROR_CODES,
    FUSED,
    SCAN,
    rebuild_loop,
    split_scan_inputs,
    split_scan_outputs,
)
from lstmc.ir.ops.differentiation import CHECKPOINT, CUSTOM_VJP
from lstmc.ir.ops.elementwise import *
from lstmc.ir.ops.indexing import GATHER, SCATTER
from lstmc.ir.ops.ranking import RANK
from lstmc.ir.ops.reductions import FOLDS, MATMUL, REDUCE_MAX, REDUCE_MIN, REDUCE_PROD, REDUCE_SUM
from lstmc.ir.ops.rules import Backward, Batch
from lstmc.ir.ops.sources import CARRIED, CONSTANT, DIM, IOTA
from lstmc.ir.ops.stopping import LOOPS, SIZE, WHILE
from lstmc.ir.ops.views import BROADCAST, CONCAT, RESHAPE, SLICE, TRANSPOSE, WINDOW

BUILT_IN.update(OPS)
