import sys

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gsbp_ray.compression.gsbp.kernels import cuda, cuda_sampler
from gsbp_ray.compression.gsbp.kernels.posterior import Posterior, rate_bytes
from gsbp_ray.compression.replica import checksums_cuda
from gsbp_ray.compression.replica.checksums import Spans
from gsbp_ray.spec.methods import GsbpOptions
from tests.support import kernel_checks

POINTERS = {torch.uint8: "*u8", torch.int16: "*i16", torch.int32: "*i32", torch.int64: "*i64"}
POINTERS |= {torch.float32: "*fp32", torch.int8: "*i8", torch.bfloat16: "*bf16", torch.bool: "*u1"}


def interpret():
    kernel_checks.check_all(cuda, checksums_cuda.sum_spans, "cpu", steps=12)
    cuda_sampler.MOST_PROGRAMS = tl.constexpr(
        2
    )  # so that each has several spans, as in a large model
    kernel_checks.check_sampler(cuda, "cpu", blocks=5000, count=1200, steps=4)
    print("agrees")


def compile_for(architecture):
    """Compiles each kernel for the arguments that its launcher really passes."""
    done = set()

    def compile_instead(kernel, programs, *arguments):
        signature, constants = {}, {}
        for parameter, value in zip(kernel.params, arguments, strict=True):
            is_one = not torch.is_tensor(value) and value == 1 and not parameter.do_not_specialize
            if torch.is_tensor(value):
                signature[parameter.name] = POINTERS[value.dtype]
            elif isinstance(value, float):
                signature[parameter.name] = "fp32"
            elif parameter.is_constexpr or value is None or is_one:  # Triton makes a constant of 1
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            else:
                signature[parameter.name] = "i32"
        if (key := repr((kernel.__name__, signature, constants))) in done:
            return
        done.add(key)
        source = ASTSource(kernel, signature, constants)
        target = GPUTarget("cuda", architecture, 32)
        compiled = triton.compile(source, target, {"enable_fp_fusion": False})
        assert compiled.asm["cubin"]
        assert f".target sm_{architecture}" in compiled.asm["ptx"]
        print(kernel.__name__)

    cuda.launch = cuda_sampler.launch = checksums_cuda.launch = compile_instead
    for flags in None, torch.zeros(2, dtype=torch.bool):
        checksums_cuda.sum_spans(Spans([torch.zeros(3)]), flags)
    sizes, rules, cpu = kernel_checks.AWKWARD_SIZES, kernel_checks.RULES, torch.device("cpu")
    kernel_checks.run_round(cuda, "cpu", rules["restarts"], sizes, 4, 0, kernel_checks.ALL_TYPES)
    kernel_checks.run_round(cuda, "cpu", rules["stride"], [64], 1, 0, kernel_checks.FP32)
    for blocks, count in (1, 1), (2**21, 20):
        posterior = Posterior(blocks, cpu).configure(blocks, GsbpOptions())
        terms = kernel_checks.blank_rows(1, count, "cpu")[1][None]
        cuda.learn(posterior, cuda.draw(posterior, count, salt=12345), terms, rate_bytes(1, cpu))


if __name__ == "__main__":
    interpret() if sys.argv[1] == "interpret" else compile_for(int(sys.argv[2]))
