"""The generator of loop kernels that load along one loop and store along another, by transposing tiles."""

from graphkiln.codegen.emitter import conversions
from graphkiln.codegen.kernels.base import KernelEmitter, TaskGrid
from graphkiln.ir import DType, dims
from graphkiln.llvm_ir.builder import Function, Val
from graphkiln.llvm_ir.vector_ops import transpose_vectors
from graphkiln.loop_ir.loop_nest import LoopNest, get_root_exprs

#: The tile's extent along the loads and along the stores. Runs of several cache lines keep the prefetcher active.
_TILE_ROWS, _TILE_COLUMNS = 32, 256


def _define_block_transpose(code: Function, dtype: DType) -> None:
    """Define in `code` the in-place transpose of consecutive blocks of lanes x lanes elements of `dtype`."""
    blocks, lanes = code.add_pointer_parameter("blocks", dtype), code.lanes
    with code.for_range(0, code.add_integer_parameter("block_count")) as block:
        start = blocks + block * (lanes * lanes)
        pointers = [start + row * lanes for row in range(lanes)]
        for pointer, row in zip(pointers, transpose_vectors([x.load(lanes) for x in pointers]), strict=True):
            pointer.store(row)


def emit_transpose(k: KernelEmitter, nest: LoopNest) -> TaskGrid:
    """Emit `nest` with the emitter `k`, as one task per transposed tile.

    A task copies its transposed loads to scratch memory, transposes them, and stores the results.
    """
    (*batch, row, column), loads, code, lanes = nest.parallel_loops, nest.transposed_loads, k.code, k.target.lanes
    tiles = {x: k.allocate_scratch(conversions.get_storage_dtype(x.dtype), _TILE_ROWS * _TILE_COLUMNS) for x in loads}
    tile_counts = dims.ceildiv(row.extent, _TILE_ROWS), dims.ceildiv(column.extent, _TILE_COLUMNS)
    grid = [*(loop.extent for loop in batch), *tile_counts]
    k.hoist_invariants(roots := get_root_exprs(nest.stores))
    with code.for_range(k.begin, k.end) as task, k.enter_scope():
        *batch_index, top, left = code.unravel_index(task, list(map(k, grid)))
        k.emitted.update(zip(batch, batch_index, strict=True))
        top, left = top * _TILE_ROWS, left * _TILE_COLUMNS
        bottom, right = (top + _TILE_ROWS).min(k(row.extent)), (left + _TILE_COLUMNS).min(k(column.extent))
        row_blocks, column_blocks = (bottom - top + (lanes - 1)) // lanes, (right - left + (lanes - 1)) // lanes

        def emit_offset(row_block: Val, column_block: Val, index: Val) -> Val:
            """Emit the offset of vector `index` in the tensor's block (`row_block`, `column_block`)."""
            block = (column_block - left // lanes) * row_blocks + row_block - top // lanes
            return (block * lanes + index % lanes) * lanes

        with k.emit_loop(column, loads, left, right) as index:
            for vector in k.emit_vector_loop(row, lanes, loads, top // lanes, top // lanes + row_blocks):
                for load, tile in tiles.items():
                    stored = conversions.convert_to_storage(k.emit_value(load), load.dtype)
                    (tile + emit_offset(k(vector.block), index // lanes, index)).store(stored)
        for tile in tiles.values():
            function = code.module.get_function("transpose", _define_block_transpose, tile.dtype)
            code.call_void(function, [tile, row_blocks * column_blocks])
        with k.emit_loop(row, roots, top, bottom) as index:
            for vector in k.emit_vector_loop(column, lanes, roots, left // lanes, left // lanes + column_blocks):
                for load, tile in tiles.items():
                    stored = (tile + emit_offset(index // lanes, k(vector.block), index)).load(lanes)
                    k.emitted[load] = conversions.convert_from_storage(stored, load.dtype)
                k.emit_stores(nest.stores)
    return TaskGrid(dims.product(grid))
