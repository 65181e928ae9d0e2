"""SIMD intrinsics for numba, in LLVM IR: numba's compiled loops cannot keep a tile in registers.

Addresses are unchecked integers. numba does not invalidate the cache of a caller when only this
file changes.
"""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic

# numba's target and cache key: the host's CPU features, unless NUMBA_CPU_FEATURES overrides them.
_FEATURE_OVERRIDE = config.CPU_FEATURES
_CPU_FEATURES = set(
    (codegen.get_host_cpu_features() if _FEATURE_OVERRIDE is None else _FEATURE_OVERRIDE).split(",")
)
HAS_AVX2 = {"+avx2", "+fma"} <= _CPU_FEATURES
TILE_ROWS = 6
LANES = 32 if "+avx512f" in _CPU_FEATURES else 16
"""The floats in two vector registers, so that a tile of accumulators takes twelve registers."""

_FLOAT, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_FLOAT, LANES)


def _emit_pointer(builder: Any, address: Any, float_offset: Any, pointee: Any = _VECTOR) -> Any:
    pointer = builder.gep(builder.inttoptr(address, _FLOAT.as_pointer()), [float_offset])
    return builder.bitcast(pointer, pointee.as_pointer())


def _emit_broadcast(builder: Any, value: Any, lane_count: int = LANES) -> Any:
    vector = ir.VectorType(value.type, lane_count)(ir.Undefined)
    vector = builder.insert_element(vector, value, _I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, lane_count)(None))


def _emit_call(builder: Any, name: str, return_type: Any, *args: Any) -> Any:
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


@intrinsic
def accumulate_tile(
    _: Any, lhs_addresses: Any, lhs_stride: Any, panels: Any, inner_size: Any, out_addresses: Any
) -> Any:
    """Compute out += lhs[::lhs_stride] @ panels[:, :inner_size] for TILE_ROWS address pairs."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        lhs_array, panels, out_array = (
            context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 2, 4)
        )
        lhs_stride, inner_size = args[1], args[3]
        panel_count, panel_height, _ = cgutils.unpack_tuple(builder, panels.shape)
        lhs_addresses, out_addresses = (
            [builder.load(builder.gep(array.data, [_I64(i)])) for i in range(TILE_ROWS)]
            for array in (lhs_array, out_array)
        )
        rhs_vectors = builder.bitcast(panels.data, _VECTOR.as_pointer())
        accumulators = [cgutils.alloca_once(builder, _VECTOR) for _ in range(TILE_ROWS)]
        with cgutils.for_range(builder, panel_count) as panel:
            column = builder.mul(panel.index, _I64(LANES))
            out_pointers = [_emit_pointer(builder, address, column) for address in out_addresses]
            for accumulator, pointer in zip(accumulators, out_pointers, strict=True):
                builder.store(_VECTOR(None), accumulator)
                _emit_prefetch(builder, pointer)
            with cgutils.for_range(builder, inner_size) as k:
                rhs_index = builder.add(builder.mul(panel.index, panel_height), k.index)
                rhs = builder.load(builder.gep(rhs_vectors, [rhs_index]), align=4)
                for accumulator, address in zip(accumulators, lhs_addresses, strict=True):
                    lhs_offset = builder.mul(k.index, lhs_stride)
                    lhs = builder.load(_emit_pointer(builder, address, lhs_offset, _FLOAT))
                    operands = (_emit_broadcast(builder, lhs), rhs, builder.load(accumulator))
                    result = _emit_call(builder, f"llvm.fma.v{LANES}f32", _VECTOR, *operands)
                    builder.store(result, accumulator)
            for accumulator, pointer in zip(accumulators, out_pointers, strict=True):
                result = builder.fadd(builder.load(pointer, align=4), builder.load(accumulator))
                builder.store(result, pointer, align=4)

    return types.void(lhs_addresses, types.int64, panels, types.int64, out_addresses), emit_ir


@intrinsic
def copy_lanes(_: Any, source: Any, destination: Any, float_count: Any) -> Any:
    """Copy min(LANES, `float_count`) floats from address `source` to address `destination`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source, destination, float_count = args
        is_full_vector = builder.icmp_signed(">=", float_count, _I64(LANES))
        with builder.if_else(is_full_vector) as (vector_branch, scalar_branch):
            with vector_branch:
                vector = builder.load(_emit_pointer(builder, source, _I64(0)), align=4)
                builder.store(vector, _emit_pointer(builder, destination, _I64(0)), align=4)
            with scalar_branch, cgutils.for_range(builder, float_count) as lane:
                value = builder.load(_emit_pointer(builder, source, lane.index, _FLOAT))
                builder.store(value, _emit_pointer(builder, destination, lane.index, _FLOAT))

    return types.void(types.int64, types.int64, types.int64), emit_ir


@intrinsic
def compute_radius_mask(_: Any, points: Any, x: Any, y: Any, z: Any, squared_radius: Any) -> Any:
    """Return a bit mask of the (3, 64) `points` that lie strictly within the ball at (x, y, z)."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        vectors = builder.bitcast(data, ir.VectorType(_FLOAT, 64).as_pointer())
        *center, squared_radius = (_emit_broadcast(builder, value, 64) for value in args[1:])
        deltas = [
            builder.fsub(builder.load(builder.gep(vectors, [_I64(axis)]), align=4), center[axis])
            for axis in range(3)
        ]
        squared_distances = reduce(builder.fadd, [builder.fmul(delta, delta) for delta in deltas])
        return builder.bitcast(builder.fcmp_ordered("<", squared_distances, squared_radius), _I64)

    return types.uint64(points, *[types.float32] * 4), emit_ir


@intrinsic
def prefetch_floats(_: Any, address: Any, float_count: Any) -> Any:
    """Prefetch the cache lines of `float_count` floats at `address`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        with cgutils.for_range_slice(builder, _I64(0), args[1], _I64(16)) as (start, _):
            _emit_prefetch(builder, _emit_pointer(builder, args[0], start))

    return types.void(types.int64, types.int64), emit_ir


def _emit_prefetch(builder: Any, pointer: Any) -> None:
    byte_pointer = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), byte_pointer, _I32(0), _I32(3), _I32(1))
