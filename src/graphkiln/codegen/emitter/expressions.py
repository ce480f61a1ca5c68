"""The emitter of loop IR expressions and stores."""

import functools
import operator
from collections import ChainMap
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from graphkiln.abi import ContextField, LaunchField, NativeSymbol
from graphkiln.codegen.emitter import conversions, memory_access
from graphkiln.codegen.emitter.dimensions import ContextLayout
from graphkiln.codegen.emitter.loops import LoopEmitter
from graphkiln.codegen.emitter.memory_access import combine_masks
from graphkiln.codegen.emitter.reductions import emit_reduction
from graphkiln.codegen.emitter.scalar_ops import emit_scalar_op
from graphkiln.ir import Dim, DType, dims
from graphkiln.ir.dtypes import INT32, INT64
from graphkiln.ir.reductions import get_identity
from graphkiln.llvm_ir.builder import Function, Pointer, Val, Variable
from graphkiln.loop_ir import expr
from graphkiln.loop_ir.expr import Expr, IndirectIndex, MemRef, Store
from graphkiln.loop_ir.loop_nest import RowNest, get_root_exprs


class ExprEmitter(LoopEmitter):
    """An emitter for a kernel function, whose first two parameters are the context and the launch arguments.

    `buffer_pointers` has the base pointer of each buffer. A tuned kernel adds its scratch buffers to it.
    """

    def __init__(self, code: Function, layout: ContextLayout) -> None:
        super().__init__(code, layout)
        self.buffer_pointers: dict[expr.BufferRef, Pointer] = {}
        self._launch = code.add_pointer_parameter("launch_arguments")
        self._scan_totals: dict[Expr, Variable] = {}

    def get_buffer_pointer(self, buffer: expr.BufferRef, dtype: DType) -> Pointer:
        """Return the base of `buffer` as a pointer to the storage type of `dtype`."""
        if isinstance(buffer, int) and buffer not in self.buffer_pointers:
            with self.code.goto_entry_block():
                word, offset = (self._launch[LaunchField.ARGUMENTS + 2 * buffer + field] for field in (0, 1))
                self.buffer_pointers[buffer] = (self.context[word] + offset).cast_to_pointer(dtype)
        return self.buffer_pointers[buffer].to(conversions.get_storage_dtype(dtype))

    def emit_pointer(self, ref: MemRef) -> Pointer:
        """Emit the pointer to the element `ref`."""
        return self.get_buffer_pointer(ref.buffer, ref.dtype) + self(ref.address)

    def emit_row_nest(self, nest: RowNest, begin: Val, end: Val, panel: tuple[Val, int] | None = None) -> None:
        """Emit the stores of `nest` for the rows from `begin` to `end`, restricted to `panel` as in `emit_row`."""
        with self.emit_row_loop(nest.rows, get_root_exprs(nest.stores), begin, end):
            self.emit_row(nest, panel)

    def emit_row(self, nest: RowNest, panel: tuple[Val, int] | None = None) -> None:
        """Emit the stores of `nest` for the current row: in all columns, or in `panel`, given as (index, width)."""
        column, lanes = nest.column, self.choose_lane_count(nest.column)
        if column.extent == 1:
            with self.enter_scope({column: self(0)}):
                self.emit_stores(nest.stores)
            return
        start: Val | int = 0
        stop = None
        if panel and not dims.is_always_le(column.extent, panel[1]):
            start = panel[0] * (panel[1] // lanes)
            stop = start + panel[1] // lanes
        for _ in self.emit_vector_loop(column, lanes, get_root_exprs(nest.stores), start, stop):
            self.emit_stores(nest.stores)

    def _emit_polynomial(self, dim: dims.Polynomial) -> Val:
        """Emit `dim`, in the entry block if it is invariant in all loops."""
        assert not isinstance(dim, expr.LoopVar), f"loop variable {dim} is not bound by an enclosing loop"
        if isinstance(dim, IndirectIndex):
            return self._emit_indirect_index(dim)
        if any(isinstance(symbol, (expr.LoopVar, IndirectIndex)) for symbol in dim.symbols):
            return super()._emit_polynomial(dim)
        scopes, self.emitted = self.emitted, ChainMap(self.emitted.maps[-1])
        with self.code.goto_entry_block():
            self.emitted[dim] = value = super()._emit_polynomial(dim)
        self.emitted = scopes
        return value

    def _emit_indirect_index(self, symbol: IndirectIndex) -> Val:
        """Emit `symbol` with its bounds check. An index that is out of range records an error and becomes 0."""
        raw, size = self.emit_value(symbol.value), self(symbol.extent)
        fits_int32 = raw.dtype.itemsize <= 4 and dims.get_bounds(symbol.extent)[1] <= dims.MAX_SIZE
        raw, limit = (x.to(INT32 if fits_int32 else INT64) for x in (raw, size))
        index = (raw < 0).select(raw + limit, raw)
        is_out_of_range = (index < 0) | (index >= limit)
        tail_mask = self.vector.mask if self.vector and self._is_varying(symbol) else None
        is_error = combine_masks([is_out_of_range, tail_mask, *self.emit_conditions(symbol.predicate)])
        assert is_error is not None
        with self.code.if_then(is_error.any()):
            invalid_index = is_error.select(raw.to(INT64), -(2**63)).reduce_lanes(Val.max)
            error_id = self._launch[LaunchField.FIRST_ERROR_ID] + symbol.error_id
            self.code.call_void(NativeSymbol.FAIL, [self.context, error_id, invalid_index, size, 0, 0])
        return is_out_of_range.select(0, index).to(INT64)

    def _emit_strided_pointer(self, ref: MemRef) -> tuple[Pointer, Val | int]:
        """Emit the first lane's pointer to `ref` and the lane stride, or else a vector of pointers and 0."""
        base, address = self.get_buffer_pointer(ref.buffer, ref.dtype), self._expand_lanes(ref.address)
        if self.vector is None:
            return base + self(address), 0
        lane, stride = self.vector.lane, self._compute_lane_stride(address)
        if stride is not None:
            return base + self(address - stride * lane), self.emit_dynamic_dim(stride)
        terms = dims.get_terms(address)
        varying = dims.from_terms(t for t in terms if any(lane in x.symbols or self._is_varying(x) for x in t[0]))
        offsets = self(varying).splat(self.vector.lanes)
        fits_int32 = max(map(abs, dims.get_bounds(varying))) <= dims.MAX_SIZE  # then one instruction gathers all lanes
        return base + self(address - varying) + (offsets.to(INT32) if fits_int32 else offsets), 0

    def emit_value(self, node: Expr) -> Val:
        if node not in self.emitted:
            self.emitted[node] = self._emit_node(node)
        return self.emitted[node]

    def _emit_node(self, node: Expr) -> Val:
        match node:
            case expr.Apply(_, name, arguments):
                return emit_scalar_op(name, *map(self.emit_value, arguments))
            case expr.Load():
                return self._emit_load(node)
            case expr.Literal(dtype, data):
                register_dtype = conversions.get_register_dtype(dtype)
                is_float = register_dtype.kind == "f"
                number = np.frombuffer(data, dtype if is_float else register_dtype)[0]
                return self.code.constant(float(number) if is_float else int(number), register_dtype)
            case expr.IndexValue(dtype, index):
                return conversions.emit_cast(self(self._expand_lanes(index)), dtype)
            case expr.BufferAddress(dtype, buffer):
                return self.get_buffer_pointer(buffer, dtype).cast_to_address()
            case expr.Reduction():
                return emit_reduction(self, node)
            case expr.PrefixScan():
                return self._emit_prefix_scan(node)
            case expr.Select():
                return self._emit_select(node)
            case expr.CacheWrite():
                self.emit_stores([node])
                return self.emit_value(node.value)
            case expr.Convert(dtype, expr.Apply(_, "round", (value,))):
                return conversions.emit_rounding_cast(self.emit_value(value), dtype)
            case expr.Convert(dtype, value):
                return conversions.emit_cast(self.emit_value(value), dtype)
            case expr.Reinterpret(dtype, value):
                stored = conversions.convert_to_storage(self.emit_value(value), value.dtype)
                return conversions.convert_from_storage(stored.bitcast(conversions.get_storage_dtype(dtype)), dtype)
        assert isinstance(node, expr.RunCounter), f"node of type {type(node).__name__} has no value to emit"
        return self.context[ContextField.RUN_COUNT]

    def _emit_load(self, load: expr.Load, fill: bytes = b"") -> Val:
        """Emit `load`. Where a uniform term of its predicate is false, it reads the element `fill`, by default 0."""
        if load.after:
            self.emit_value(load.after)
        ref, (conditions, masks) = load.ref, self._emit_predicate(load.predicate)
        vector = self.vector if self.vector and self.vector.loop in load.free_vars else None
        if vector and not masks and (index := self._find_row_index(ref.address)) is not None:
            row = self.emit_pointer(ref._replace(address=ref.address - index))
            if index.extent == 256 and ref.dtype.itemsize == 1:
                stored = memory_access.gather_from_byte_table(row, self(index), vector.mask, combine_masks(conditions))
            else:
                length, indices = self(index.extent), self(index)
                stored = memory_access.gather_from_row(row, length, indices, vector.mask, combine_masks(conditions))
        else:
            lanes, masks = (vector.lanes, [*vector.tail_masks, *masks]) if vector else (1, masks)
            pointer, stride = self._emit_strided_pointer(ref)
            stored = memory_access.load_strided(pointer, stride, lanes, masks, combine_masks(conditions), fill)
        return conversions.convert_from_storage(stored, ref.dtype)

    def _find_row_index(self, address: Dim) -> IndirectIndex | None:
        """Return the indirect index that is the only varying term of `address`, if its row has int32 offsets."""
        varying = (x for x in expr.find_indirect_indices([address]) if self._is_varying(x))
        in_row = (x for x in varying if not self._is_varying(address - x))
        return next((x for x in in_row if dims.get_bounds(x.extent)[1] <= dims.MAX_SIZE), None)

    def _emit_select(self, select: expr.Select) -> Val:
        """Emit `select`. Full vectors of padding are loaded, because x86 branches to select between two registers."""
        predicate, load, fill = select.predicate, select.if_true, select.if_false
        if isinstance(load, expr.Load) and isinstance(fill, expr.Literal) and load.predicate == predicate:
            stride = self._compute_lane_stride(self._expand_lanes(load.ref.address))
            if not load.after and load not in self.emitted and memory_access.is_fill_supported(self.code, stride):
                loaded = self._emit_load(load, fill.data)
                mask = combine_masks([x for x in self.emit_conditions(predicate) if x.lanes > 1])
                return loaded if mask is None else mask.select(loaded, self.emit_value(fill))
        condition = functools.reduce(operator.and_, self.emit_conditions(predicate))
        return condition.select(self.emit_value(select.if_true), self.emit_value(select.if_false))

    def _emit_prefix_scan(self, scan: expr.PrefixScan) -> Val:
        term = self.emit_value(scan.term)
        identity = self.code.constant(get_identity(scan.combine, scan.dtype), term.dtype, term.lanes)
        if scan not in self._scan_totals:  # the iterations of an unrolled loop share one accumulator
            with self.code.goto_entry_block():
                self._scan_totals[scan] = self.code.add_variable(identity)
        total = self._scan_totals[scan]
        with self.code.if_then(self(scan.step).equals(0)):
            total.value = identity
        total.value = emit_scalar_op(scan.combine, total.value, term)
        return total.value

    def emit_stores(self, stores: Sequence[Store]) -> None:
        """Emit `stores` for the current iteration. All values are computed first, since a store may be in place."""
        lanes, masks = (self.vector.lanes, self.vector.tail_masks) if self.vector else (1, ())
        for store, value in [(store, self.emit_value(store.value)) for store in stores]:
            ref, combine = store.ref, store.combine
            result = emit_scalar_op(combine, self._emit_load(expr.Load(ref)), value) if combine else value
            pointer, stride = self._emit_strided_pointer(ref)
            # An index into an empty axis has already recorded its error, and its replacement 0 is out of range too.
            is_nonempty = combine_masks(self(index.extent) > 0 for index in expr.find_indirect_indices([ref.address]))
            with nullcontext() if is_nonempty is None else self.code.if_then(is_nonempty):
                stored = conversions.convert_to_storage(result, ref.dtype).splat(lanes)
                memory_access.store_strided(pointer, stride, stored, masks)

    def emit_interleaved_stores(self, stores: Sequence[Store], loop: expr.LoopVar) -> None:
        """Emit `stores` for all iterations of the short `loop`, whose elements are interleaved with the lanes."""
        assert self.vector
        self.hoist_invariants(get_root_exprs(stores))
        iterations = []
        for iteration in range(int(loop.extent)):
            with self.enter_scope({loop: self(iteration)}):
                iterations.append([conversions.convert_to_storage(self.emit_value(x.value), x.dtype) for x in stores])
        for store, values in zip(stores, zip(*iterations, strict=True), strict=True):
            pointer, _ = self._emit_strided_pointer(store.ref._replace(address=store.ref.address - loop))
            vectors = [value.splat(self.vector.lanes) for value in values]
            memory_access.store_interleaved(pointer, vectors, self.vector.tail_masks)
