"""Rewrites a function so that a runtime sees where each `if` and loop begins and ends.

On plain values it acts as before.

1. `return`, `break` and `continue` become assignments, and what follows them moves into the other side of their `if`.
2. `and`, `or`, conditional expressions and list comprehensions become statements.
3. Each read of a variable is checked, since the ways of a block may leave it without one value.
"""

from __future__ import annotations

import ast
import copy
import dis
import itertools
import linecache
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import CodeType
from typing import Any

_RUNTIME = "exportkit's runtime"  # a constant that `bound` replaces
_MAX_COPIES = 5000  # of statements that follow an exit
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_ON_LISTS = ("len", "max", "min", "sum", "list", "tuple", "reversed", "bool")
_ON_TENSORS = ("tolist", "unbind")
_ON_STEPS = ("range", "zip", "enumerate", "reversed")
Exits = Mapping[type, Callable[[Any], list[ast.stmt]]]


class _Done(ast.stmt):
    """Statements that are rewritten already."""

    _fields = ("statements",)

    def __init__(self, statements: list[ast.stmt] | None = None) -> None:  # a copy is made without it
        self.statements = statements or []


def _parse(template: str, at: ast.AST, **parts: Any) -> list[ast.stmt]:
    """`RUNTIME` and the names of `parts` are replaced; a list stands for statements."""

    class Fill(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            return ast.copy_location(ast.Constant(_RUNTIME), at) if node.id == "RUNTIME" else parts.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> Any:
            given = parts.get(getattr(node.value, "id", ""))
            return (
                (given or [ast.copy_location(ast.Pass(), at)]) if isinstance(given, list) else self.generic_visit(node)
            )

    tree = ast.parse(template)
    for node in ast.walk(tree):
        ast.copy_location(node, at)
    return Fill().visit(tree).body


def _expression(template: str, at: ast.AST, **parts: Any) -> ast.expr:
    return _parse(template, at, **parts)[0].value  # type: ignore[attr-defined]


def _inside(nodes: Iterable[ast.AST], stop: tuple[type, ...] = ()) -> Iterator[ast.AST]:
    """All that belongs to the same function, without looking into the kinds in `stop`."""
    for node in nodes:
        yield node
        if not isinstance(node, (*_SCOPES, *stop)):
            yield from _inside(ast.iter_child_nodes(node), stop)


def _reached(statements: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements, and those under their `if`s."""
    for statement in statements:
        yield statement
        if isinstance(statement, ast.If):
            yield from _reached([*statement.body, *statement.orelse])


def _raises(statements: list[ast.stmt]) -> bool:
    exits = (ast.Raise, ast.Return, ast.Break, ast.Continue)
    first = next((node for node in _inside(statements) if isinstance(node, exits)), None)
    return isinstance(first, ast.Raise) and first in statements


class _Function(ast.NodeTransformer):
    """As a visitor it rewrites expressions. A statement is known by its line."""

    def __init__(self, node: ast.FunctionDef, declined: Collection[int], outer: Collection[str] = ()) -> None:
        self._node, self._declined, self._numbers, self._copies = node, declined, itertools.count(), 0
        stored = (part.id for part in ast.walk(node) if isinstance(part, ast.Name) and type(part.ctx) is not ast.Load)
        self._variables = {*outer, *stored, "_ek_result"}
        self._helpers: list[ast.stmt] = []
        self._in_own_scope = True

    def rewrite(self) -> ast.FunctionDef:
        node = self._node
        if any(isinstance(part, (ast.Yield, ast.YieldFrom)) for part in _inside(node.body)):
            self._in_own_scope = False
            node.body = list(map(self.visit, node.body))
            return node
        declared = [part for part in _inside(node.body) if isinstance(part, (ast.Global, ast.Nonlocal))]
        last = node.body[-1]
        body = self._block([*node.body, *_parse("return", last)], {ast.Return: self._return})
        node.body = [*declared, *self._helpers, *body, *_parse("return RUNTIME.known(_ek_result)", last)]
        return node

    def _name(self, stem: str) -> str:
        return f"_ek_{stem}_{next(self._numbers)}"

    def _return(self, node: ast.Return) -> list[ast.stmt]:
        return _parse("_ek_result = VALUE", node, VALUE=self.visit(node.value or _expression("None", node)))

    # Statements

    def _block(self, statements: list[ast.stmt], exits: Exits, line: int | None = None) -> list[ast.stmt]:
        """`line` is that of the loop which these exits leave."""
        made: list[ast.stmt] = []
        for index, node in enumerate(statements):
            rest = statements[index + 1 :]
            if type(node) in exits:
                return made + exits[type(node)](node)
            if isinstance(node, ast.If) and any(type(part) in exits for part in _reached([node])):
                if (copies := self._copies + len(rest)) > _MAX_COPIES:
                    raise RecursionError
                self._copies, node.body, node.orelse = copies, node.body + copy.deepcopy(rest), node.orelse + rest
                return made + self._if(node, exits, line)
            if (
                isinstance(node, ast.With)
                and [ast.unparse(part) for part in rest] == ["return"]
                and ast.Return in exits
            ):
                node.items, node.body = list(map(self.visit, node.items)), self._block(node.body + rest, exits)
                return [*made, *_parse("_ek_result = None", node), node]  # a context may swallow an exception
            if isinstance(node, (ast.For, ast.While)) and self._can_roll(node):
                if plain := self._without_else(node) or (ast.Return in exits and self._without_returns(node)):
                    return made + self._block(plain + rest, exits, line)
                made += self._loop(node)
            else:
                made += self._statement(node)
        return made

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        if isinstance(node, (_Done, ast.Global, ast.Nonlocal)):
            return getattr(node, "statements", None) or _parse("pass", node)
        if isinstance(node, ast.If):
            return self._if(node, {}, None)
        if isinstance(node, _SCOPES):
            return [self.visit(node)]
        blocks = [
            (owner, field, self._block(block, {}))
            for owner in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ()))
            for field in ("body", "orelse", "finalbody")
            if (block := getattr(owner, field, None))
        ]
        for owner, field, _ in blocks:
            setattr(owner, field, [])
        self.generic_visit(node)
        for owner, field, block in blocks:
            setattr(owner, field, block)
        return [node]

    def _branch(self, test: str, then: list[ast.stmt], otherwise: list[ast.stmt], at: ast.AST, line: int) -> Any:
        name = self._name("branch")
        template = f"{name} = RUNTIME.branch({line}, {test})\n"
        template += f"if {name}.then(): THEN\nif {name}.otherwise(): OTHERWISE\n{name}.join()"
        return _parse(template, at, THEN=then, OTHERWISE=otherwise)

    def _test(self, node: ast.expr, name: str, line: int, is_repeated: bool = False) -> list[ast.stmt]:
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return self._test(node.operand, name, line, is_repeated) + _parse(f"{name} = RUNTIME.negated({name})", node)
        if not isinstance(node, ast.BoolOp):
            return _parse(f"{name} = RUNTIME.test(TEST, {is_repeated})", node, TEST=self.visit(node))
        made, *others = (self._test(part, name, line, is_repeated) for part in node.values)
        for other in others:
            made += self._branch(
                name if isinstance(node.op, ast.And) else f"RUNTIME.negated({name})", other, [], node, line
            )
        return made

    def _if(self, node: ast.If, exits: Exits, line: int | None) -> list[ast.stmt]:
        is_plain = node.lineno in self._declined or _raises(node.body) or _raises(node.orelse)
        then, otherwise = (self._block(side, exits, line) for side in (node.body, node.orelse))
        if is_plain:
            return _parse(
                "if TEST: THEN\nelse: OTHERWISE", node.test, TEST=self.visit(node.test), THEN=then, OTHERWISE=otherwise
            )
        name, line = self._name("test"), line or node.lineno
        return self._test(node.test, name, line) + self._branch(name, then, otherwise, node.test, line)

    def _can_roll(self, node: ast.For | ast.While) -> bool:
        loops, jumps = (ast.For, ast.While), (ast.Break, ast.Continue)
        inner = [part for part in _inside(node.body) if isinstance(part, loops)]
        own = {
            part
            for part in _inside([*node.body, *(s for loop in inner for s in loop.orelse)], loops)
            if isinstance(part, jumps)
        }
        return node.lineno not in self._declined and own <= set(_reached(node.body))

    def _replace(self, node: ast.For | ast.While, change: Callable[[ast.stmt], list[ast.stmt] | None]) -> bool:
        """The statements of a loop's body and `if`s. True if `change` has given others for any."""
        sides = (side for part in _reached(node.body) if isinstance(part, ast.If) for side in (part.body, part.orelse))
        found = False
        for block in [node.body, *sides]:
            for index, part in reversed(list(enumerate(block))):
                if others := change(part):
                    block[index : index + 1], found = others, True
        return found

    def _without_else(self, node: ast.For | ast.While) -> list[ast.stmt] | None:
        if not (last := node.orelse):
            return None
        name, node.orelse = self._name("broke"), []
        self._replace(node, lambda part: _parse(f"{name} = True\nbreak", part) if isinstance(part, ast.Break) else None)
        return [*_parse(f"{name} = False", node), node, *_parse(f"if not {name}: LAST", node, LAST=last)]

    def _without_returns(self, node: ast.For | ast.While) -> list[ast.stmt] | None:
        name = self._name("returned")

        def from_inner_loop(part: ast.stmt) -> list[ast.stmt] | None:
            is_loop = isinstance(part, (ast.For, ast.While)) and self._can_roll(part) and not part.orelse
            return self._without_returns(part) if is_loop else None  # type: ignore[arg-type]

        def as_break(part: ast.stmt) -> list[ast.stmt] | None:
            if not isinstance(part, ast.Return):
                return None
            return _parse(
                f"_ek_result = VALUE\n{name} = True\nbreak", part, VALUE=part.value or _expression("None", part)
            )

        self._replace(node, from_inner_loop)
        if not self._replace(node, as_break):
            return None
        return [*_parse(f"{name} = False", node), node, *_parse(f"if {name}: return _ek_result", node)]

    def _steps(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in _ON_STEPS:
            node.args = list(map(self._steps, node.args))
            node.func, node.keywords = (
                _expression("RUNTIME.on_steps(F)", node, F=node.func),
                list(map(self.visit, node.keywords)),
            )
            return node
        return self.visit(node)

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        name, flag, line = self._name("loop"), self._name("proceed"), node.lineno
        if isinstance(node, ast.For):
            at, source = node.iter, self._steps(node.iter)
            start, again = _parse(f"{flag} = True", at), _parse("pass", at)
            first = _parse(f"TARGET = {name}.item", at, TARGET=self.visit(node.target))
        else:
            at, source, first = node.test, _expression("RUNTIME.ENDLESS", node), []
            start, again = (self._test(copy.deepcopy(at), flag, line, is_repeated) for is_repeated in (False, True))
        exits: Exits = {
            ast.Break: lambda part: _parse(f"{flag} = False", part),
            ast.Continue: lambda _: copy.deepcopy(again),
        }
        body = first + self._block([*node.body, ast.copy_location(_Done(again), at)], exits, line)
        template = f"{name} = RUNTIME.loop({line}, {flag!r}, SOURCE)\nwhile {name}.proceeds(): BODY"
        return start + _parse(template, at, SOURCE=source, BODY=body)

    # Expressions

    def _helper(self, node: ast.expr, template: str, **parts: Any) -> ast.expr:
        """A call of a new inner function, which sees the same variables."""
        name = self._name("helper")
        self._helpers += map(self.visit, _parse(f"def {name}():\n{template}", node, **parts))
        return _expression(f"{name}()", node)

    def _can_move(self, node: ast.expr) -> bool:
        is_tied = (
            isinstance(part, (ast.NamedExpr, ast.Await)) or getattr(part, "id", "") in ("super", "locals")
            for part in ast.walk(node)
        )
        return self._in_own_scope and node.lineno not in self._declined and not any(is_tied)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if not self._can_move(node):
            return self.generic_visit(node)
        return self._helper(node, " if TEST: return A\n return B", TEST=node.test, A=node.body, B=node.orelse)

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        hidden = {
            part.id for clause in node.generators for part in ast.walk(clause.target) if isinstance(part, ast.Name)
        }
        if not self._can_move(node) or hidden & {getattr(part, "id", "") for part in ast.walk(node.generators[0].iter)}:
            return self._in_inner_scope(node)
        body = _parse("_ek_items.append(ITEM)", node, ITEM=node.elt)
        for clause in reversed(node.generators):
            for test in reversed(clause.ifs):
                body = _parse("if TEST: BODY", node, TEST=test, BODY=body)
            body = _parse("for TARGET in SOURCE: BODY", node, TARGET=clause.target, SOURCE=clause.iter, BODY=body)
        return self._helper(node, " _ek_items = []\n BODY\n return _ek_items", BODY=body)

    def _in_inner_scope(self, node: ast.AST) -> Any:
        before, self._in_own_scope = self._in_own_scope, False
        self.generic_visit(node)
        self._in_own_scope = before
        return node

    visit_Lambda = visit_SetComp = visit_DictComp = visit_GeneratorExp = _in_inner_scope
    visit_ClassDef = visit_AsyncFunctionDef = _in_inner_scope

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        return _Function(node, self._declined, self._variables).rewrite()

    def visit_Name(self, node: ast.Name) -> Any:
        is_read = isinstance(node.ctx, ast.Load) and node.id in self._variables
        return _expression("RUNTIME.known(NAME)", node, NAME=node) if is_read else node

    def visit_MatchClass(self, node: ast.MatchClass) -> Any:
        return node

    visit_MatchValue = visit_MatchClass  # type: ignore[assignment]

    def visit_Call(self, node: ast.Call) -> Any:
        takes_list = (name := getattr(node.func, "id", "")) in _ON_LISTS and len(node.args) == 1 and not node.keywords
        self.generic_visit(node)
        if getattr(node.func, "attr", "") in _ON_TENSORS:
            node.func = _expression("RUNTIME.on_tensors(F)", node, F=node.func)
        node.func = _expression(f"RUNTIME.on_lists({name!r}, F)", node, F=node.func) if takes_list else node.func
        return node


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        yield from codes_in(inner) if isinstance(inner, CodeType) else ()


def _compiled(tree: ast.Module, like: CodeType) -> CodeType | None:
    whole = compile(ast.fix_missing_locations(tree), like.co_filename, "exec", dont_inherit=True)
    wanted = like.co_name, like.co_firstlineno, like.co_freevars
    return next((c for c in codes_in(whole) if (c.co_name, c.co_firstlineno, c.co_freevars) == wanted), None)


def _gist(code: CodeType) -> list[Any]:
    """What shows an edit, and does not depend on how the module was compiled."""
    telling = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "BINARY_OP", "COMPARE_OP")
    steps = (step for part in codes_in(code) for step in dis.get_instructions(part))
    return [code.co_names, *(s.argval for s in steps if s.opname.startswith(telling) or type(s.argval) is float)]


def _definition(code: CodeType) -> tuple[ast.Module, ast.FunctionDef] | None:
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return None
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == code.co_name):
        if min([node.lineno, *(part.lineno for part in node.decorator_list)]) == code.co_firstlineno:
            return tree, node
    return None


def headers(code: CodeType) -> dict[int, str]:
    """The lines of a function at which a block may begin: "if", or "for" where it walks over something."""
    found: dict[int, str] = {}
    for node in ast.walk(definition[1]) if (definition := _definition(code)) else ():
        lists = getattr(node, "attr", "") in _ON_TENSORS or isinstance(node, ast.ListComp)
        header: Any = (
            node if lists or isinstance(node, ast.IfExp) else getattr(node, "iter", getattr(node, "test", None))
        )
        header = node if getattr(getattr(node, "func", None), "id", "") == "bool" else header
        kind = "for" if lists or isinstance(node, (ast.For, ast.While)) else "if"
        lines = (
            range(min(header.lineno, getattr(node, "lineno", header.lineno)), header.end_lineno + 1) if header else ()
        )
        found |= {line: kind for line in lines if found.get(line) != "for"}
    return found


def rewritten(code: CodeType, declined: Collection[int]) -> CodeType | None:
    """None without the function's source. The statements at the `declined` lines stay as they are."""
    if (
        not (definition := _definition(code))
        or not (plain := _compiled(definition[0], code))
        or _gist(plain) != _gist(code)
    ):
        return None
    if {"NameError", "UnboundLocalError", "locals"} & {name for part in codes_in(code) for name in part.co_names}:
        return None  # it would notice that a variable is set on every way
    try:
        _Function(definition[1], declined).rewrite()
        return _compiled(definition[0], code)
    except (RecursionError, SyntaxError):  # too deeply nested
        return None


def bound(code: CodeType, runtime: Any) -> CodeType:
    def constant(value: Any) -> Any:
        return (
            bound(value, runtime)
            if isinstance(value, CodeType)
            else runtime
            if type(value) is str and value == _RUNTIME
            else value
        )

    return code.replace(co_consts=tuple(map(constant, code.co_consts)))
