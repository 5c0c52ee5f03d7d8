"""A Numba type for one block: 64 floats that stay in vector registers.

Numba unrolls short loops into scalar code, and cannot turn comparisons into a bit mask. Given
the block as one LLVM vector, the compiler picks the instructions (AVX2, AVX-512, NEON) itself.

Numba's cache does not watch this file: after changing it, touch `cpu.py`.
"""

import operator
from collections.abc import Callable
from typing import Any

import gsbp_ray.compression.replica.addresses  # noqa: F401  (it must be first to import Numba)

# isort: split
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from gsbp_ray.compression.blocks import BLOCK

_FLOAT, _INT32, _BITS = ir.FloatType(), ir.IntType(32), ir.IntType(BLOCK)
_VECTOR = ir.VectorType(_FLOAT, BLOCK)
_WORDS, _HALF_WORDS = ir.VectorType(_INT32, BLOCK), ir.VectorType(ir.IntType(16), BLOCK)
_BYTES, _BYTE_POINTER = ir.VectorType(ir.IntType(8), BLOCK), ir.IntType(8).as_pointer()


class BlockType(types.Type):
    pass


@register_model(BlockType)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


block = BlockType("Block")
address = length = types.int64
bits = types.uint64


def _generated(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *arguments)` callable from Numba code, with that signature."""

    def decorate(emit: Callable[..., Any]) -> Any:
        lowering = signature, lambda context, builder, _, arguments: emit(builder, *arguments)
        # Numba reads the number of arguments off the typing function.
        by_arity = {
            1: lambda context, a: lowering,
            2: lambda context, a, b: lowering,
            3: lambda context, a, b, c: lowering,
        }
        return intrinsic(by_arity[len(signature.args)])

    return decorate


def _call(builder: Any, name: str, result: Any, *arguments: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, arguments, **flags)


def _pointer(builder: Any, at: Any, kind: Any) -> Any:
    return builder.inttoptr(at, kind.as_pointer())


def _copy(builder: Any, target: Any, source: Any, count: Any, width: int) -> None:
    pointers = (builder.bitcast(pointer, _BYTE_POINTER) for pointer in (target, source))
    cgutils.raw_memcpy(builder, *pointers, count, width)


def _load(builder: Any, at: Any, count: Any, kind: Any, width: int) -> Any:
    source, padded = _pointer(builder, at, kind), cgutils.alloca_once(builder, kind)
    short = builder.icmp_signed("<", count, count.type(BLOCK))
    with builder.if_then(short, likely=False):
        builder.store(kind(None), padded)
        _copy(builder, padded, source, count, width)
    return builder.load(builder.select(short, padded, source), align=width)


def _store(builder: Any, at: Any, count: Any, values: Any, width: int) -> None:
    target, padded = _pointer(builder, at, values.type), cgutils.alloca_once(builder, values.type)
    short = builder.icmp_signed("<", count, count.type(BLOCK))
    builder.store(values, builder.select(short, padded, target), align=width)
    with builder.if_then(short, likely=False):
        _copy(builder, target, padded, count, width)


def _prefetch(builder: Any, at: Any, width: int) -> None:
    # Last line first: in rising order, the processor would guess a stream and fetch too much.
    for offset in reversed(range(0, width * BLOCK, 64)):
        line = builder.inttoptr(builder.add(at, at.type(offset)), _BYTE_POINTER)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _INT32(0), _INT32(3), _INT32(1))


def _each(word: int) -> Any:
    return _WORDS([word] * BLOCK)


@_generated(block(address, length))
def load(builder: Any, at: Any, count: Any) -> Any:
    """The `count` floats at an address, padded with zeros."""
    return _load(builder, at, count, _VECTOR, 4)


@_generated(types.void(address, length, block))
def store(builder: Any, at: Any, count: Any, values: Any) -> None:
    _store(builder, at, count, values, 4)


@_generated(block(address, length))
def load_bf16(builder: Any, at: Any, count: Any) -> Any:
    words = builder.zext(_load(builder, at, count, _HALF_WORDS, 2), _WORDS)
    return builder.bitcast(builder.shl(words, _each(16)), _VECTOR)


@_generated(types.void(address, length, block))
def store_bf16(builder: Any, at: Any, count: Any, values: Any) -> None:
    """It cuts off what `round_to_bf16` would round."""
    words = builder.lshr(builder.bitcast(values, _WORDS), _each(16))
    _store(builder, at, count, builder.trunc(words, _HALF_WORDS), 2)


@_generated(block(address, length))
def load_int8(builder: Any, at: Any, count: Any) -> Any:
    return builder.sitofp(_load(builder, at, count, _BYTES, 1), _VECTOR)


@_generated(types.void(address, length, block))
def store_int8(builder: Any, at: Any, count: Any, values: Any) -> None:
    """The nearest that fit."""
    for name, bound in ("minnum", 127.0), ("maxnum", -127.0):
        values = _call(
            builder, f"llvm.{name}.v{BLOCK}f32", _VECTOR, values, _VECTOR([bound] * BLOCK)
        )
    nearest = _call(builder, f"llvm.rint.v{BLOCK}f32", _VECTOR, values)
    _store(builder, at, count, builder.trunc(builder.fptosi(nearest, _WORDS), _BYTES), 1)


@_generated(block(block))
def round_to_bf16(builder: Any, values: Any) -> Any:
    """To the nearest. Ties go to the even one."""
    words = builder.bitcast(values, _WORDS)
    is_odd = builder.and_(builder.lshr(words, _each(16)), _each(1))
    nearest = builder.and_(builder.add(builder.add(words, _each(0x7FFF)), is_odd), _each(-(2**16)))
    is_number = builder.fcmp_ordered("==", values, values)
    return builder.bitcast(builder.select(is_number, nearest, _each(0x7FC00000)), _VECTOR)


@_generated(types.void(address))
def prefetch(builder: Any, at: Any) -> None:
    """Ask for the cache lines of a block. Harmless past the end of a tensor."""
    _prefetch(builder, at, 4)


@_generated(types.void(address))
def prefetch_bf16(builder: Any, at: Any) -> None:
    _prefetch(builder, at, 2)


@_generated(types.int64(address))
def load_byte(builder: Any, at: Any) -> Any:
    return builder.zext(builder.load(_pointer(builder, at, ir.IntType(8))), ir.IntType(64))


@_generated(types.int64(address))
def load_int32(builder: Any, at: Any) -> Any:
    return builder.sext(builder.load(_pointer(builder, at, _INT32)), ir.IntType(64))


@_generated(types.int64(address))
def load_int64(builder: Any, at: Any) -> Any:
    return builder.load(_pointer(builder, at, ir.IntType(64)))


@_generated(types.void(address, types.uint8))
def store_byte(builder: Any, at: Any, value: Any) -> None:
    builder.store(value, _pointer(builder, at, value.type))


@_generated(bits(address))
def load_bits(builder: Any, at: Any) -> Any:
    return builder.load(_pointer(builder, at, _BITS), align=1)


@_generated(types.void(address, bits))
def store_bits(builder: Any, at: Any, value: Any) -> None:
    builder.store(value, _pointer(builder, at, _BITS), align=1)


@_generated(block(types.float32))
def fill(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_VECTOR(ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, BLOCK)(None))


@_generated(block(bits, block, block))
def select(builder: Any, mask: Any, where_set: Any, elsewhere: Any) -> Any:
    # Each lane shifts its bit into the sign. Casting the mask to 64 truth values would be shorter,
    # but takes several times as long without AVX-512.
    lanes = ir.VectorType(_INT32, BLOCK)
    halves = builder.bitcast(mask, ir.VectorType(_INT32, 2))
    spread = builder.shuffle_vector(halves, halves, lanes([lane // 32 for lane in range(BLOCK)]))
    shifted = builder.shl(spread, lanes([31 - lane % 32 for lane in range(BLOCK)]))
    return builder.select(builder.icmp_signed("<", shifted, lanes(None)), where_set, elsewhere)


@_generated(bits(block, block))
def less(builder: Any, left: Any, right: Any) -> Any:
    return builder.bitcast(builder.fcmp_ordered("<", left, right), _BITS)


@_generated(bits(block, block))
def equal(builder: Any, left: Any, right: Any) -> Any:
    return builder.bitcast(builder.fcmp_ordered("==", left, right), _BITS)


@_generated(types.int64(bits))
def count_set(builder: Any, mask: Any) -> Any:
    return _call(builder, f"llvm.ctpop.i{BLOCK}", _BITS, mask)


@_generated(block(block))
def absolute(builder: Any, values: Any) -> Any:
    return _call(builder, f"llvm.fabs.v{BLOCK}f32", _VECTOR, values)


@_generated(types.float32(block))
def total(builder: Any, values: Any) -> Any:
    name = f"llvm.vector.reduce.fadd.v{BLOCK}f32"
    return _call(builder, name, _FLOAT, _FLOAT(0), values, fastmath=("reassoc",))


@_generated(types.int32(types.float32))
def float_bits(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, _INT32)


def _define_operator(function: Any, instruction: str) -> None:
    @_generated(block(block, block))
    def lanewise(builder: Any, left: Any, right: Any) -> Any:
        return getattr(builder, instruction)(left, right)

    @overload(function)
    def on_blocks(left, right):  # type: ignore[no-untyped-def]  # must match the lambda
        return (lambda left, right: lanewise(left, right)) if left == right == block else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
