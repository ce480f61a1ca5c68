"""Code generation for each distinct kernel, and for the launcher that computes its task count and cost."""

from collections.abc import Callable
from typing import Any

from graphkiln.abi import NativeSymbol
from graphkiln.codegen.emitter.dimensions import ContextLayout, DimEmitter
from graphkiln.codegen.kernels.attention.kernel import emit_attention
from graphkiln.codegen.kernels.base import KernelEmitter, TaskGrid
from graphkiln.codegen.kernels.depthwise import emit_depthwise
from graphkiln.codegen.kernels.dft import emit_dft
from graphkiln.codegen.kernels.gemm.kernel import emit_gemm
from graphkiln.codegen.kernels.loops import emit_loop_nest
from graphkiln.codegen.kernels.nms import emit_nms
from graphkiln.codegen.kernels.sort import emit_sort
from graphkiln.codegen.kernels.winograd.kernel import emit_winograd
from graphkiln.ir.dedicated import Dft, NonMaxSuppression
from graphkiln.llvm_ir.builder import Module
from graphkiln.loop_ir.loop_nest import LoopNest
from graphkiln.schedule import kernels
from graphkiln.schedule.plan import Launch
from graphkiln.schedule.tuned_kernels import AttentionKernel, DepthwiseKernel, GemmKernel, WinogradKernel
from graphkiln.target.cost_model import CACHE_BYTES_PER_CYCLE

#: The kernel generators, by the type of the kernel's description or, for a `DedicatedKernel`, of its operation.
_GENERATORS: dict[type, Callable[[KernelEmitter, Any], TaskGrid]] = {
    LoopNest: emit_loop_nest,
    GemmKernel: emit_gemm,
    WinogradKernel: emit_winograd,
    DepthwiseKernel: emit_depthwise,
    AttentionKernel: emit_attention,
    kernels.SortKernel: emit_sort,
    Dft: emit_dft,
    NonMaxSuppression: emit_nms,
}


def get_launcher_name(kernel_name: str) -> str:
    return f"launch_{kernel_name}"


def define_kernel(module: Module, layout: ContextLayout, launch: Launch) -> str:
    """Add the kernel of `launch` and its launcher to `module`, with the context `layout`, and return its name.

    An equal kernel that already exists is reused.
    """

    def define_functions(name: str) -> None:
        kernel = KernelEmitter(module.add_function(name), layout)
        key = launch.kernel.op if isinstance(launch.kernel, kernels.DedicatedKernel) else launch.kernel
        grid = _GENERATORS[type(key)](kernel, launch.kernel)
        code = module.add_function(get_launcher_name(name))
        code.is_optimized = False
        emit_dim, arguments = DimEmitter(code, layout), code.add_pointer_parameter("launch_arguments")
        flops, traffic_bytes = emit_dim(launch.cost.flops), emit_dim(launch.cost.bytes)
        cycles = flops // (grid.flops_per_lane_cycle * code.lanes) + traffic_bytes // CACHE_BYTES_PER_CYCLE
        work = [emit_dim(grid.task_count), emit_dim(kernel.scratch_bytes), flops, traffic_bytes, cycles]
        code.call_void(NativeSymbol.LAUNCH, [emit_dim.context, arguments, code.get_symbol(name), *work])

    return module.intern_symbol((launch.kernel, launch.cost), launch.kernel.kind, define_functions)
