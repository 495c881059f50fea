"""The rewriting of a function's statements leaves its meaning alone."""

import inspect
import random
import runpy

import pytest

import exportkit
from exportkit.stages.capture.statements import rewriter
from exportkit.stages.capture.statements.blocks import Blocks
from support import Net, rows
from test_statements import ifs_in_a_row


def test_function_keeps_its_code():
    before = ifs_in_a_row.__code__
    exportkit.export(Net(ifs_in_a_row), *rows(2), verify=False)
    assert ifs_in_a_row.__code__ is before


def test_edited_source_is_not_used(tmp_path):
    (file := tmp_path / "model.py").write_text(inspect.getsource(ifs_in_a_row))
    function = runpy.run_path(str(file))["ifs_in_a_row"]
    file.write_text(file.read_text().replace("x + 1", "x - 1"))
    assert rewriter.rewritten(function.__code__, ()) is None


def random_block(chance, depth, in_loop):
    lines = []
    for _ in range(chance.randint(1, 3)):
        test = chance.choice(["n % 2", "not n % 3", "n % 2 and log.append(0)", "n > 9 or not n % 5", "log[2:]"])
        heads = [
            f"if {test}:",
            "for i in range(3):",
            f"while (fuel := fuel - 1) > 0 and ({test}):",
            "try:",
            "with nothing():",
        ]
        simple = ["n = n * 3 + 1", "log.append(n)", f"n += 1 if {test} else 2", "n += sum([k for k in log if k % 2])"]
        line = chance.choice(simple + ["return n, log"] + ["break", "continue"] * in_loop + heads * 2 * bool(depth))
        lines.append(line)
        if line.endswith(":"):
            lines += [
                "  " + part for part in random_block(chance, depth - 1, in_loop or line.startswith(("for", "while")))
            ]
            if line == "try:" or (not line.startswith("with") and chance.random() < 0.3):
                lines.append("finally:" if line == "try:" else "else:")
                lines += ["  " + part for part in random_block(chance, depth - 1, in_loop)]
    return lines


@pytest.mark.parametrize("seed", range(4))
def test_rewritten_code_acts_as_the_original_on_plain_values(seed, tmp_path):
    chance = random.Random(seed)
    for number in range(40):
        body = "\n  ".join(["fuel = 20", *random_block(chance, 3, False)])
        source = f"from contextlib import nullcontext as nothing\ndef f(n, log):\n  {body}\n"
        (file := tmp_path / f"f{number}.py").write_text(source)
        plain = runpy.run_path(str(file))["f"]
        code = rewriter.bound(rewriter.rewritten(plain.__code__, ()), Blocks(None, None, None, ()))
        for n in range(6):
            logs = [], []
            assert type(plain)(code, plain.__globals__)(n, logs[0]) == plain(n, logs[1]), source
            assert logs[0] == logs[1], source
