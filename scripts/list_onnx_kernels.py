"""Rewrites backends/exportkit_onnx/kernels.json: the dtypes that onnxruntime's CPU provider runs, by operator.

Run it with the oldest `onnxruntime` that pyproject.toml allows.
The same query in `onnxruntime-gpu` crashes on a machine without CUDA.
"""

import json
from pathlib import Path

from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

OPSET = 20

table = {}
for kernel in get_all_opkernel_def():
    first, last = kernel.version_range
    if (kernel.provider, kernel.domain) == ("CPUExecutionProvider", "") and first <= OPSET <= last:
        for parameter, names in kernel.type_constraints.items():
            plain = {name[7:-1] for name in names if name.startswith("tensor(") and "float8" not in name}
            table.setdefault(f"{kernel.op_name}.{parameter}", set()).update(plain - {"string"})
text = json.dumps({key: " ".join(sorted(names)) for key, names in sorted(table.items()) if names}, indent=0)
(Path(__file__).parents[1] / "backends/exportkit_onnx/kernels.json").write_text(text + "\n")
