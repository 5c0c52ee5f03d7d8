import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gsbp_ray.compression.gsbp.kernels import cuda
from gsbp_ray.compression.gsbp.kernels.blocks import Momentum
from gsbp_ray.compression.gsbp.kernels.posterior import Posterior
from gsbp_ray.compression.replica import checksums_cuda, masters_cuda
from gsbp_ray.spec.methods import GsbpOptions
from tests.support import kernel_checks

POINTERS = {torch.uint8: "*u8", torch.int16: "*i16", torch.int32: "*i32", torch.int64: "*i64"}
POINTERS |= {torch.float32: "*fp32", torch.int8: "*i8"}


def interpret():
    for replicas, rule in enumerate(kernel_checks.RULES.values(), start=1):
        kernel_checks.check_codec(cuda, "cpu", rule, replicas=replicas, seed=replicas)
    kernel_checks.check_non_finite(cuda, "cpu")
    kernel_checks.check_masters(masters_cuda.absorber, "cpu")
    kernel_checks.check_checksums(checksums_cuda.checksummer, "cpu")
    for options in (GsbpOptions(), GsbpOptions(temperature=0, prior=False)):
        kernel_checks.check_sampler(cuda, "cpu", options=options)
    print("agrees")


def compile_for(architecture):
    """Compiles each kernel for the arguments that its launcher really passes."""

    def compile_instead(kernel, programs, *arguments):
        signature, constants = {}, {}
        for parameter, value in zip(kernel.params, arguments, strict=True):
            if torch.is_tensor(value):
                signature[parameter.name] = POINTERS[value.dtype]
            elif isinstance(value, float):
                signature[parameter.name] = "fp32"
            elif parameter.is_constexpr or value == 1:  # Triton makes a constant of every 1
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            else:
                signature[parameter.name] = "i32"
        source, target = (
            ASTSource(kernel, signature, constants),
            GPUTarget("cuda", architecture, 32),
        )
        compiled = triton.compile(source, target, {"enable_fp_fusion": False})
        assert compiled.asm["cubin"]
        assert f".target sm_{architecture}" in compiled.asm["ptx"]
        print(kernel.__name__)

    cuda.launch = masters_cuda.launch = checksums_cuda.launch = compile_instead
    checksums_cuda.checksummer([torch.zeros(3)])()
    masters_cuda.absorber([torch.zeros(3)], [torch.zeros(3).bfloat16()])()
    blocks, _ = kernel_checks.make_replica(kernel_checks.AWKWARD_SIZES, 0, "cpu")
    outer = Momentum.at_rest(blocks.count, "cpu")
    for replicas, share, name in ((4, 5, "restarts"), (2, 1, "stride")):
        rule = kernel_checks.RULES[name]
        posterior = Posterior(blocks.count, torch.device("cpu"))
        posterior.configure(replicas * share, GsbpOptions())
        records = kernel_checks.strided_records(replicas, share, "cpu", rule.bits)
        drawn = cuda.draw(posterior, replicas * share, salt=12345)
        cuda.encode(blocks, drawn, records)
        cuda.reduce(blocks, drawn[:share], records, records[0], rule)
        cuda.feed_back(blocks, drawn[:share], records, records[0], rule)
        terms = records.expand(replicas // 2, -1, -1, -1)
        cuda.apply(blocks, drawn, records, terms, outer, rule)
        cuda.learn(posterior, drawn, records, torch.tensor(0, dtype=torch.int32))


if __name__ == "__main__":
    interpret() if sys.argv[1] == "interpret" else compile_for(int(sys.argv[2]))
