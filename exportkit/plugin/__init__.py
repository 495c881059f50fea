"""The public API for backends and adapters. The built-in ones use nothing else of exportkit."""

from exportkit._infra.archives import archive_names
from exportkit._infra.console import log, progress
from exportkit._infra.patching import Patch, Swap
from exportkit._infra.version import VERSION
from exportkit._torch import example_value, expression, is_provable, retyped, run_fake, schema, size_oblivious
from exportkit.calls.dynamic_shapes import Role
from exportkit.calls.examples import Call
from exportkit.calls.signature import Signature, TensorSpec
from exportkit.calls.trees import unique_names
from exportkit.eager.wrappers import unwrapped
from exportkit.errors import ArtifactError, ExportError, InputError, LowerError, NeedsFixedSizes, brief, suggestion
from exportkit.extension.adapter import Adapter, WrapperKind
from exportkit.extension.backend import Backend, Lowered, Opening, Runner
from exportkit.extension.devices import resolve_device
from exportkit.extension.generator import Decoder, Generator, Transcript, Trial
from exportkit.extension.torch_formats import (
    extra_files,
    limits_under,
    open_with_operators,
    operator_notes,
    place_weights,
    refusing_new_assumptions,
    save_archive,
    torch_runner,
)
from exportkit.graph.decoding import Decoding, append_to_cache
from exportkit.graph.decompose import decompose, library_rules, signature_of
from exportkit.graph.edit import ASSERTIONS, arguments, emit, is_random, remove_dead_nodes, replace, unpack, value_of
from exportkit.graph.fold_batch_norm import fold_batch_norm
from exportkit.graph.functionalize import restore_in_place
from exportkit.graph.guards import Guard
from exportkit.graph.integer_operators import dynamic_product, quantized_weight
from exportkit.graph.markers import with_own_symbol
from exportkit.graph.program import (
    Method,
    Program,
    branch,
    current_device,
    describe,
    inputs_of,
    line_of,
    loop,
    module_of,
    operator_name,
    outputs_of,
)
from exportkit.graph.quantization import Int8Scheme
from exportkit.graph.rows import allow_empty_batch
from exportkit.graph.smooth import rounded_in_vain
from exportkit.graph.subprograms import first_failing
from exportkit.graph.to_exported import owned_weights
from exportkit.shapes.conditions import axes_in

__all__ = [
    "ASSERTIONS",
    "VERSION",
    "Adapter",
    "ArtifactError",
    "Backend",
    "Call",
    "Decoder",
    "Decoding",
    "ExportError",
    "Generator",
    "Guard",
    "InputError",
    "Int8Scheme",
    "LowerError",
    "Lowered",
    "Method",
    "NeedsFixedSizes",
    "Opening",
    "Patch",
    "Program",
    "Role",
    "Runner",
    "Signature",
    "Swap",
    "TensorSpec",
    "Transcript",
    "Trial",
    "WrapperKind",
    "allow_empty_batch",
    "append_to_cache",
    "archive_names",
    "arguments",
    "axes_in",
    "branch",
    "brief",
    "current_device",
    "decompose",
    "describe",
    "dynamic_product",
    "emit",
    "example_value",
    "expression",
    "extra_files",
    "first_failing",
    "fold_batch_norm",
    "inputs_of",
    "is_provable",
    "is_random",
    "library_rules",
    "limits_under",
    "line_of",
    "log",
    "loop",
    "module_of",
    "open_with_operators",
    "operator_name",
    "operator_notes",
    "outputs_of",
    "owned_weights",
    "place_weights",
    "progress",
    "quantized_weight",
    "refusing_new_assumptions",
    "remove_dead_nodes",
    "replace",
    "resolve_device",
    "restore_in_place",
    "retyped",
    "rounded_in_vain",
    "run_fake",
    "save_archive",
    "schema",
    "signature_of",
    "size_oblivious",
    "suggestion",
    "torch_runner",
    "unique_names",
    "unpack",
    "unwrapped",
    "value_of",
    "with_own_symbol",
]
