"""The patches that this backend makes, while it compiles."""

from exportkit.plugin import Patch

INPUT_CHECKS = Patch(
    ("torch._inductor.codegen.cpp_wrapper_cpu.CppWrapperCpu.generate_input_output_runtime_checks",),
    "The package checks its inputs on every call.",
)
KERNEL_CHOICES = Patch(
    ("torch._C._select_conv_backend", "torch._inductor.codegen.cpp.CppKernel.need_use_acc_helper"),
    "A choice between kernels that are right at every size leaves no guard.",
)
