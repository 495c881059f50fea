"""Rewrites backends/exportkit_onnx/older_kernels.json: those of kernels.json that old runtimes have too.

Run it with onnxruntime 1.15, the oldest for Python 3.11. That cannot list its kernels, so each is tried.
It needs numpy 1, and so onnx 1.17.
"""

import json
from pathlib import Path

import onnx
import onnxruntime
from onnx import helper

FOLDER, OPSETS = Path(__file__).parents[1] / "backends/exportkit_onnx", range(13, 19)
REQUIRED = {"INT": 1, "INTS": [1], "FLOAT": 1.0, "STRING": "i->i"}
known = json.loads((FOLDER / "kernels.json").read_text())
onnxruntime.set_default_logger_severity(4)


def has_kernel(op_type, parameter, dtype, opset):
    if not onnx.defs.has(op_type, opset):
        return False
    schema = onnx.defs.get_schema(op_type, opset)
    allowed = {item.type_param_str: [name[7:-1] for name in item.allowed_type_strs] for item in schema.type_constraints}
    if dtype not in allowed.get(parameter, [dtype]):
        return False

    def port(number, formal):
        choices = allowed.get(formal.type_str, [formal.type_str[7:-1]])
        usual = next((name for name in ("float", "int64", "uint8", "bool") if name in choices), "float")
        name = dtype if formal.type_str == parameter else usual
        return helper.make_tensor_value_info(f"input{number}", getattr(onnx.TensorProto, name.upper()), None)

    inputs = [port(*item) for item in enumerate(schema.inputs[: schema.min_input])]
    attributes = {name: REQUIRED.get(a.type.name) for name, a in schema.attributes.items() if a.required}
    outputs = [f"output{number}" for number in range(schema.min_output)]
    node = helper.make_node(op_type, [item.name for item in inputs], outputs, **attributes)
    graph = helper.make_graph([node], "trial", inputs, [onnx.ValueInfoProto(name=name) for name in outputs])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    except Exception as error:
        return "NOT_IMPLEMENTED" not in str(error)  # any other complaint is about the made-up node
    return True


def entry(key, dtype):
    """The dtype, followed by the first opset from which on it has a kernel."""
    lacking = [opset for opset in OPSETS if not has_kernel(*key.split("."), dtype, opset)]
    return [dtype] if not lacking else [f"{dtype}:{lacking[-1] + 1}"] * (lacking[-1] < OPSETS[-1])


table = {key: " ".join(word for dtype in names.split() for word in entry(key, dtype)) for key, names in known.items()}
(FOLDER / "older_kernels.json").write_text(json.dumps({k: text for k, text in table.items() if text}, indent=0) + "\n")
