"""Rewrites of one step of generation, where every small node is paid for at each token."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from exportkit.plugin import (
    Decoding,
    Method,
    append_to_cache,
    arguments,
    axes_in,
    emit,
    expression,
    inputs_of,
    outputs_of,
    remove_dead_nodes,
    replace,
    run_fake,
    unpack,
)
from exportkit_onnx.operators.decoder import cached_attention, rotary_embedding

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten.reshape.default)
_COPIES = (aten.contiguous.default, aten.clone.default, aten.to.dtype, aten.to.dtype_layout, aten.type_as.default)


def drop_cache_guards(method: Method, decoding: Decoding) -> None:
    """The runtime checks the cache's fixed dims, and the operators that read it check the others."""
    cache = {index for index, port in enumerate(method.signature.inputs) if port.name in decoding.cache}
    for node in method.graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        if any(index in cache for index, _ in axes_in(node.meta.get("guard", True))):
            method.graph.erase_node(node)
    remove_dead_nodes(method.graph)


def share_sizes(method: Method) -> None:
    """Each free dim is read once, from the first input that has it."""
    graph = method.graph
    sources: dict[Any, tuple[Node, int]] = {}
    for node, port in reversed(list(zip(inputs_of(graph), method.signature.inputs, strict=True))):
        sources |= {name: (node, dim) for dim, name in enumerate(port.shape or ())}
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        name = method.dims.get(str(expression(node.meta["val"])))
        if name in sources and name is not None and node.args[0].op != "placeholder":
            node.args = sources[name]
    remove_dead_nodes(graph)


def _shape(node: Node) -> list[Any]:
    return list(map(expression, node.meta["val"].shape))


def _is(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.target in targets


def _plain(node: Any) -> Any:
    """Past the steps that change neither values nor shape."""
    while _is(node, *_COPIES) and node.meta["val"].dtype == node.args[0].meta["val"].dtype:
        node = node.args[0]
    return node


def _appended(node: Node) -> Node | None:
    """The `append` that gives these keys or values, whose heads may have been repeated since."""
    if _is(node := _plain(node), *_RESHAPES) and _is(repeated := _plain(node.args[0]), aten.expand.default):
        source = repeated.args[0]
        while _is(source, aten.slice.Tensor) and _shape(source) == _shape(source.args[0]):
            source = source.args[0]
        if not (_is(source, aten.unsqueeze.default) and source.args[1] == 2):
            return None
        node, shape = source.args[0], _shape(node)
        while _is(node, aten.slice.Tensor) and _shape(node) == _shape(node.args[0]):
            node = node.args[0]
        batch, heads, groups, *rest = _shape(repeated)
        if _shape(node) != [batch, heads, *rest] or shape != [batch, heads * groups, *rest]:
            return None
    return node if _is(node := _plain(node), append_to_cache) and node.args[3] == 0 else None


def _half(node: Any, of: Node) -> tuple[int, int] | None:
    if not (_is(node, aten.slice.Tensor) and _plain(node.args[0]) is of):
        return None
    named = arguments(node)
    ends = named["start"], named["end"]
    if named["dim"] not in (3, -1) or named["step"] != 1 or any(isinstance(end, Node) for end in ends):
        return None
    return slice(*ends).indices(_shape(of)[3])[:2]


def _angles(node: Any, x: Node) -> Node | None:
    """For sines or cosines that all heads share and whose two halves are equal: those for [batch, position, dim]."""
    if not (_is(node, aten.unsqueeze.default) and node.args[1] == 1):
        return None
    source = table = node.args[0]
    while _is(source, aten.cos.default, aten.sin.default, *_COPIES) or (
        _is(source, aten.mul.Tensor) and not isinstance(source.args[1], Node)
    ):
        source = source.args[0]
    is_doubled = _is(source, aten.cat.default) and source.args[1:] in [(-1,), (2,)]
    is_doubled = is_doubled and len(source.args[0]) == 2 and source.args[0][0] is source.args[0][1]
    batch, _, length, width = _shape(x)
    fits = _shape(table) == [batch, length, width] and table.meta["val"].dtype == x.meta["val"].dtype
    return table if is_doubled and fits else None


def _rotated(node: Node) -> tuple[Node, Node, Node] | None:
    """For `x * cos + cat(-x[half:], x[:half]) * sin`: x, cos and sin."""
    if not (_is(node, aten.add.Tensor) and not node.kwargs and all(_is(a, aten.mul.Tensor) for a in node.args)):
        return None
    (x, cos), (turned, sin) = (part.args for part in node.args)
    x, width = _plain(x), _shape(node)[3]
    if not (_is(turned, aten.cat.default) and turned.args[1:] in [(-1,), (3,)] and _shape(x) == _shape(node)):
        return None
    first, *others = turned.args[0]
    halves = [_half(part, x) for part in (first.args[0], *others)] if _is(first, aten.neg.default) else []
    tables = _angles(cos, x), _angles(sin, x)
    is_rotation = halves == [(width // 2, width), (0, width // 2)] and None not in tables
    return (x, *tables) if is_rotation else None


def _heads_joined(graph: Graph, origin: Node, node: Node) -> Node:
    """[batch, head, position, dim] as [batch, position, head * dim], which is mostly what it was made from."""
    batch, heads, length, width = _shape(node := _plain(node))
    if rotation := _rotated(node):
        x = _heads_joined(graph, origin, rotation[0])
        return emit(graph, origin, rotary_embedding, x, *rotation[1:], heads, val=x.meta["val"])
    is_swap = _is(node, aten.transpose.int) and sorted(dim % 4 for dim in node.args[1:]) == [1, 2]
    split = node.args[0] if is_swap else emit(graph, origin, aten.transpose.int, node, 1, 2)
    if _is(split, *_RESHAPES) and _shape(split.args[0]) == [batch, length, heads * width]:
        return split.args[0]
    return emit(graph, origin, aten.flatten.using_ints, split, 2)


def _feeds_only(appended: Node, attention: Node, is_result: bool = True) -> bool:
    """In place, the cache is longer than its contents, so nothing else may read it."""
    steps = (*_RESHAPES, *_COPIES, aten.expand.default, aten.unsqueeze.default, aten.slice.Tensor)
    readers = [user for user in appended.users if user is not attention and not (is_result and user.op == "output")]
    return all(_is(user, *steps) and _feeds_only(user, attention, False) for user in readers)


def fuse_attention(method: Method, decoding: Decoding) -> list[str]:
    """Attention over an `append` becomes one operator that writes into the cache. Gives those inputs."""
    graph, ports = method.graph, method.signature
    names = {node: port.name for node, port in zip(inputs_of(graph), ports.inputs, strict=True)}
    results = {port.name: node for node, port in zip(outputs_of(graph), ports.outputs, strict=True)}
    in_place: list[str] = []
    for node in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        named = arguments(node)
        query, mask, caches = named["query"], named["attn_mask"], [_appended(named[key]) for key in ("key", "value")]
        if None in caches or mask is None or named["dropout_p"] or named["is_causal"] or caches[0] is caches[1]:
            continue
        keys, values = pair = [cache for cache in caches if cache]
        pasts = [names.get(cache.args[0], "") for cache in pair]
        batch, heads, length, width = _shape(query)
        new_shape = [batch, groups := _shape(keys)[1], length, width]
        if (
            [results.get(decoding.cache.get(name, "")) for name in pasts] != pair
            or any(_shape(cache.args[1]) != new_shape or not _feeds_only(cache, node) for cache in pair)
            or any(len(cache.args[0].users) > 1 for cache in pair)
            or (query.meta["val"].dtype, mask.meta["val"].ndim, width % 8, heads % groups) != (torch.float32, 4, 0, 0)
            or not isinstance(scale := named["scale"] or width**-0.5, float)
            or named["scale"] == 0
        ):
            continue
        with graph.inserting_before(node):
            joined = [_heads_joined(graph, node, part) for part in (query, keys.args[1], values.args[1])]
            split = run_fake(aten.transpose.int, (node.meta["val"], 1, 2), {})
            fakes = [split, keys.meta["val"], values.meta["val"]]
            operands = *joined, keys.args[0], values.args[0], mask, keys.args[2], heads, groups, scale
            result, *presents = unpack(graph, emit(graph, node, cached_attention, *operands, val=fakes))
            replace(node, emit(graph, node, aten.transpose.int, result, 1, 2, val=node.meta["val"]))
        for cache, present in zip(pair, presents, strict=True):
            graph.output_node().replace_input_with(cache, present)
        in_place += pasts
    remove_dead_nodes(graph)
    return in_place
