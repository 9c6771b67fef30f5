"""The launches of the float steps on strided tensors. Each kernel is made for its own shape."""

from collections.abc import Sequence
from math import prod

from cugemm.kernels.cuda.gpu import Gpu
from cugemm.kernels.cuda.launch import Launch
from cugemm.kernels.cuda.source import Format, Kernel, constant_name, float_bits
from cugemm.plan import (
    SUM_LANES,
    UINT8,
    Buffer,
    Elementwise,
    MatMul,
    Operation,
    Port,
    Reduce,
    Softmax,
    Strided,
    TensorStep,
    divide_up,
    macs,
    writes,
)

_FUNCTIONS = {
    Operation.ADD: "__fadd_rn",
    Operation.SUBTRACT: "__fsub_rn",
    Operation.MULTIPLY: "__fmul_rn",
    Operation.DIVIDE: "__fdiv_rn",
    Operation.MINIMUM: "minimum",
    Operation.MAXIMUM: "maximum",
    Operation.FMA: "__fmaf_rn",
    Operation.SELECT: "where_positive",
    Operation.SQRT: "__fsqrt_rn",
    Operation.ROUND: "rintf",
    Operation.EXP: "exponential",
    Operation.LOG: "logarithm",
    Operation.SIGMOID: "sigmoid",
}
_MATMUL_THREADS, _MATMUL_COLUMNS = 128, 32


def _type(number: int, tensor: Strided, shape: Sequence[int]) -> str:
    """The `Tensor` of tensors.cuh whose flat index runs over the first axes, of this shape."""
    axes = [
        f"Axis<{prod(shape[axis + 1 :])}, {size}, {stride}>"
        for axis, (size, stride) in enumerate(zip(shape, tensor.strides, strict=False))
        if size > 1 and stride
    ]
    kind = Format.BYTES if tensor.dtype == UINT8 else Format.FLOATS
    sample_stride = tensor.memory.size if isinstance(tensor.memory, Buffer | Port) else 0
    arguments = (number, constant_name(kind.name), tensor.offset, sample_stride, *axes)
    return f"Tensor<{', '.join(map(str, arguments))}>"


def _types(shape: Sequence[int], **tensors: Strided) -> str:
    return "".join(
        f"using {name} = {_type(number, tensor, shape)};\n"
        for number, (name, tensor) in enumerate(tensors.items())
    )


def _literal(value: float) -> str:
    return f"__uint_as_float({float_bits(value):#x})"


def _launch(
    step: TensorStep, kernel: Kernel, blocks: int, batch: int, shared_bytes: int = 0
) -> Launch:
    tensors = [*(tensor for tensor, _ in step.loads), step.result]
    memories = (tensor.memory for tensor in tensors)
    fields = {"tensors": tuple(x.view() if isinstance(x, Buffer) else x for x in memories)}
    return Launch(
        step.name,
        kernel,
        (blocks, 1, batch),
        fields,
        step.reads,
        writes(step),
        shared_bytes=shared_bytes,
        macs=macs(step),
    )


def elementwise(step: Elementwise, batch: int) -> Launch:
    values = [
        f"{_type(i, each, step.shape)}::load(step, index, "
        f"{_literal(each.scale)}, {each.zero_point})"
        for i, each in enumerate(step.operands)
    ]
    values += map(_literal, step.scalars)
    values += (
        f"{_FUNCTIONS[each.operation]}({', '.join(f'value{i}' for i in each.arguments)})"
        for each in step.instructions
    )
    result = step.result
    lines = (
        "__device__ __forceinline__ void formula(const Step& step, unsigned index) {",
        *(f"  const float value{number} = {value};" for number, value in enumerate(values)),
        f"  {_type(len(step.operands), result, step.shape)}::store(step, index, "
        f"value{len(values) - 1}, {_literal(result.inverse_step)}, {result.zero_point});",
        "}",
    )
    kernel = Kernel.of("elementwise", generated="\n".join(lines), elements=prod(step.shape))
    return _launch(step, kernel, divide_up(prod(step.shape), kernel.threads), batch)


def rows(step: Reduce | Softmax, batch: int) -> Launch:
    *outer, length = step.shape
    is_softmax = isinstance(step, Softmax)
    is_sum = isinstance(step, Reduce) and step.operation == Operation.ADD
    kernel = Kernel.of(
        "rows",
        128,
        name="softmax" if is_softmax else "reduce",
        generated=_types(outer, Operand=step.operand, Result=step.result),
        min_blocks=4,
        rows=prod(outer),
        length=length,
        takes_maximum=not is_sum,
        takes_sum=is_sum or is_softmax,
    )
    return _launch(step, kernel, divide_up(prod(outer) * SUM_LANES, kernel.threads), batch)


def matmul(step: MatMul, batch: int, gpu: Gpu) -> Launch:
    groups, m, n = step.shape
    thread_rows = _MATMUL_THREADS // (_MATMUL_COLUMNS // 4)

    def blocks(rows: int) -> int:
        return groups * divide_up(m, thread_rows * rows) * divide_up(n, _MATMUL_COLUMNS)

    is_large = m > 2 * thread_rows and batch * blocks(4) >= gpu.multiprocessors
    rows, depth = (4, 32) if is_large else (1, 32 if step.depth <= 32 else 64)
    kernel = Kernel.of(
        "matmul",
        _MATMUL_THREADS,
        generated=_types((groups,), Left=step.left, Right=step.right, Result=step.result),
        min_blocks=4,
        m=m,
        n=n,
        depth=step.depth,
        rows=rows,
        slice=depth,
        tile_columns=_MATMUL_COLUMNS,
        left_row_stride=step.left.strides[1],
        left_depth_stride=step.left.strides[2],
        right_depth_stride=step.right.strides[1],
        result_row_stride=step.result.strides[1],
    )
    floats = thread_rows * rows * (depth + 4) + depth * _MATMUL_COLUMNS
    return _launch(step, kernel, blocks(rows), batch, 4 * floats)
