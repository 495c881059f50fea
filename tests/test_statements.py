"""Choices and loops whose ways join again."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

import exportkit
from exportkit_onnx.graph_walk import graphs_in
from support import Net, assert_same, check, rows, sequences


def spread():
    levels = [(1, 0), (0.01, 0), (1, 2), (1, -2), (9, 0)]
    return [(torch.randn(n, 6) * scale + shift,) for n in (1, 2, 7) for scale, shift in levels]


def operators(artifact):
    return [node.op_type for graph in graphs_in(onnx.load(artifact.path).graph) for node in graph.node]


def ifs_in_a_row(self, x):
    for column in range(6):
        x = x + 1 if x[0, column] > 0 else self.a(x)
    return x


def idle_experts(self, x):
    chosen, out = x.argmax(-1), torch.zeros_like(x)
    for number in range(6):
        if (mine := chosen == number).any():
            out[mine] = self.a(x[mine]) * number
    return out


def experts_with_continue(self, x):
    chosen, out = x.argmax(-1), torch.zeros_like(x)
    for number in range(6):
        (mine,) = torch.where(chosen == number)
        if len(mine) == 0:
            continue
        out.index_add_(0, mine, self.a(x[mine]) - x[mine].max())
    return out


def skipped_layers(self, x):
    def layer(x, column):
        if x[:, column].mean() > 0 and not x.min() < -3:
            return x
        return self.a(x)

    x = x + 0
    for column in range(6):
        x = layer(x, column).relu_() - 0.3
    return x


def counted_in_python(self, x):
    x, hits, parts = x + 0, 0, {"sum": x.new_zeros(6)}
    for column in range(6):
        if x[:, column].sum() > 0:
            hits += 1
            parts["sum"] = parts["sum"] + x[0]
        elif x[0, column] < -1:
            x *= 0.5
    return x * hits + parts["sum"]


def greedy(self, x):
    done, tokens = torch.zeros(len(x), dtype=torch.bool, device=x.device), []
    for step in range(40):
        x = self.a(x).tanh() * 3 + step / 10
        tokens.append(x.argmax(-1))
        done |= tokens[-1] == 2
        if done.all():
            break
    return torch.stack(tokens, 1)


def growing_prefix(self, x):
    seen, step = x[:, None], 0
    while step < 30 and not (seen.abs().sum(1) > 9).all():
        following = F.scaled_dot_product_attention(seen[:, -1:], seen, seen)
        seen = torch.cat([seen, self.a(following)], 1)
        step += 1
    return seen, torch.full((1,), step)


def plain_tokens(self, x):
    state, tokens = x[0], [1]
    while True:
        state = self.a(state).sin() * 3 + tokens[-1]
        token = int(state.argmax())
        if token == 0 or len(tokens) >= 20:
            break
        tokens.append(token)
    return torch.tensor(tokens)


def first_confident_layer(self, x):
    for layer in [self.a, self.b] * 10:
        x = layer(x) * 2
        if x.softmax(-1).max() > 0.6:
            return x, x.sum()
    return -x, x.mean()


def validated_inside(self, x):
    for _ in range(30):
        x = torch.distributions.Categorical(logits=self.a(x)).probs * 3 - x
        if x.max() > 3:
            break
    return x


def suppression(self, x):
    order, kept = x[:, 0].argsort(), []
    while order.numel() > 0:
        kept.append(best := order[0])
        rest = order[1:]
        order = rest[(x[rest] - x[best]).norm(dim=1) > 2.5]
    return torch.stack(kept)


def as_often_as_the_data_says(self, x):
    for _ in range(int(x[0, 0].abs().clamp(max=5))):
        x = self.a(x)
    return x


def best_so_far(self, x):
    best, total = -float("inf"), 0
    for column in range(6):
        if x[0, column] > best:
            best = x[0, column]
        if x[0, column] < -1:
            total = 0
        total = 0.9 * total + x[0, column].item()
    return x * best + total


def found_in_two_loops(self, x):
    for row in range(3):
        for column in range(6):
            if x[0, column] > 3 - row:
                return x * row + column
    return -x


def with_an_else(self, x):
    for _ in range(20):
        x = self.a(x) * 2
        if x.max() > 20:
            break
    else:
        x = -x
    return x


def shorter_of_two(self, x):
    total = x.new_zeros(6)
    for first, second in zip(x[x[:, 0] > 0], x[x[:, 1] > 0], strict=False):
        total = total + first * second
    return total


ON_VALUES = [
    best_so_far,
    found_in_two_loops,
    with_an_else,
    shorter_of_two,
    ifs_in_a_row,
    idle_experts,
    experts_with_continue,
    skipped_layers,
    counted_in_python,
    greedy,
    growing_prefix,
    plain_tokens,
    first_confident_layer,
    validated_inside,
    suppression,
    as_often_as_the_data_says,
]


@pytest.mark.parametrize("function", ON_VALUES)
def test_ways_join(function):
    model = Net(function)
    artifact, *_ = check(model, rows(3), spread(), model, tolerance=1e-3)
    assert not any("ways" in note for note in artifact.report.changed)


def backtrace(self, x):
    score, pointers = x[:, 0], []
    for step in range(1, x.shape[1]):
        score, came_from = (score[:, :, None] + self.a.weight).max(1)
        score = score + x[:, step]
        pointers.append(came_from)
    path = [score.argmax(1)]
    for came_from in reversed(pointers):
        path.insert(0, came_from.gather(1, path[0][:, None])[:, 0])
    return torch.stack(path, 1), torch.stack(path[::-1])


def stretched(self, x):
    counts = (x[..., 0].sigmoid() * 3).long() + 1
    return pad_sequence(
        [row.repeat_interleave(count, 0) for row, count in zip(x, counts, strict=True)], batch_first=True
    )


def cut_and_padded(self, x):
    lengths = ((x[..., 0] > 0).sum(1).clamp(min=1)).tolist()
    parts = [x[row, :length] for row, length in enumerate(lengths)]
    longest = max(lengths)
    return torch.stack([F.pad(part, (0, 0, 0, longest - len(part))) for part in parts]), torch.cat(parts)


def split_by_counts(self, x):
    kept = x[..., 0] > 0
    return torch.stack([part.sum(0) for part in x[kept].split(kept.sum(1).tolist())])


def while_below_a_size(self, x):
    step, state = 0, None
    while step < x.shape[1]:
        state = x[:, step] if state is None else self.a(state) + x[:, step]
        step += 1
    return state


@pytest.mark.parametrize("function", [backtrace, stretched, cut_and_padded, split_by_counts, while_below_a_size])
def test_lists_along_a_free_size(function):
    check(Net(function), sequences((2, 5), (3, 7)), sequences((2, 5), (1, 1), (5, 2), (1, 16), (2, 41)))


def test_what_follows_a_choice_is_in_the_file_once():
    def forward(self, x):
        if x.max() > 2:
            x = x / 255
        return self.b(self.a(x))

    (artifact,) = check(Net(forward), rows(3), spread(), backends=["onnx"])
    assert operators(artifact).count("Gemm") == 2


def test_capped_loop_is_a_loop():
    (artifact,) = check(Net(greedy), rows(3), [], backends=["onnx"])
    assert (operators(artifact).count("Loop"), operators(artifact).count("Gemm")) == (1, 2)


def test_state_that_only_a_block_reads_and_writes_is_carried(backend):
    def forward(self, x):
        for column in range(6):
            if x[0, column] > 0:
                self.count += 1
                x = x + self.last
        self.last = x.mean(0)
        return x * self.count

    model = Net(forward, count=torch.zeros(()), last=torch.ones(6))
    artifact = exportkit.export(model, *rows(2), backend=backend)
    for (x,) in rows(2, 3, 1, 4):
        assert_same(artifact(x), model(x))


def test_raise_inside_a_block_is_a_raise_in_the_file(backend):
    def forward(self, x):
        for column in range(5):
            if x[0, column] > 50:
                if x[0, 5] > 50:
                    raise ValueError("too large")
                x = x - 0
        return self.a(x)

    artifact = exportkit.export(Net(forward), *rows(2), backend=backend)
    artifact(torch.tensor([[0.0, 0, 0, 0, 0, 99]]))
    with pytest.raises(exportkit.InputError, match="rejects"):
        artifact(torch.full((1, 6), 99.0))


def written_through_an_alias(self, x):
    y = x * 2
    z = y
    if x[0, 0] > 5:
        z = y + 1
    z.add_(1)
    return self.a(y + z)


def written_through_a_list(self, x):
    y, parts = x * 2, []
    if x[0, 0] > 5:
        parts.append(y)
    parts.append(x)
    y.add_(1)
    return self.a(torch.stack(parts).sum(0))


def none_on_one_side(self, x):
    extra = None
    if x[0, 0] > 5:
        extra = x * 2
    return self.a(x if extra is None else extra)


def text_on_each_side(self, x):
    mode = "large" if x[0, 0] > 5 else "small"
    return self.a(x) * len(mode.split("a")[0])


def shared_list(self, x):
    parts = other = [x]
    if x[0, 0] > 5:
        parts.append(x)
    return self.a(x) * len(other)


def caught(self, x):
    try:
        if x[0, 0] > 5:
            x = x + {}["missing"]
    except KeyError:
        x = -x
    return self.a(x)


def strides_differ(self, x):
    y = x * 2
    if x[0, 0] > 5:
        y = (x.T.contiguous() * 3).T
    z = y.contiguous()
    z += 1
    return self.a(y + z)


def maybe_unset(self, x):
    if x[0, 0] > 5:
        last = x * 2
    try:
        return self.a(last)
    except NameError:
        return self.a(x + 1)


def nan_is_not_the_largest(self, x):
    return x * max(1.0, (x[0, 0] / x[0, 0]).item())


def type_of_a_size(self, x):
    return x * (2 if isinstance(len(x), int) else 3)


def learnt_on_one_side(self, x):
    kept = x[x[:, 0] > 5]
    if x[0, 1] > 5:
        x = x + kept[0]
    return self.a(x) * kept[:1].shape[0]


@pytest.mark.parametrize(
    "function",
    [
        written_through_an_alias,
        written_through_a_list,
        none_on_one_side,
        text_on_each_side,
        shared_list,
        caught,
        learnt_on_one_side,
        strides_differ,
        maybe_unset,
        nan_is_not_the_largest,
        type_of_a_size,
    ],
)
def test_ways_that_may_not_join_stay_right_without_the_check(function):
    model = Net(function)
    artifact = exportkit.export(model, *rows(3), verify=False)
    for x in (torch.zeros(2, 6), torch.full((2, 6), 9.0)):
        assert_same(artifact(x), model(x))


def test_ways_that_cannot_join_are_refused_with_the_cause_and_a_fix_that_works():
    def forward(self, x):
        for column in range(6):
            scale = "1" if x[0, column] > 0 else "22"
            x = x * len(scale)
        return x

    def mended(self, x):
        for column in range(6):
            x = x * torch.where(x[0, column] > 0, 1, 2)
        return x

    with pytest.raises(exportkit.CaptureError, match=r"more than 16 ways.*do not join.*\n.*scale = .*\n.*torch.where"):
        exportkit.export(Net(forward), torch.ones(2, 6))
    check(Net(mended), rows(2), spread(), backends=["onnx"])


def test_list_that_grows_while_it_is_walked_is_refused():
    def forward(self, x):
        parts, count = x[:, 0].tolist(), 0
        for value in parts:
            if value > 8:
                parts.append(value / 2)
            count += 1
        return x * count

    with pytest.raises(exportkit.CaptureError):
        exportkit.export(Net(forward), examples=rows(2, 3), verify=False)


def test_python_integer_does_not_overflow():
    def forward(self, x):
        code = 0
        for digit in x[:, 0].gt(0).tolist():
            code = code * 131 + 1 + int(digit)
        return x * (code % 3)

    artifact = exportkit.export(model := Net(forward), examples=rows(2, 3), verify=False)
    assert_same(artifact(x := torch.randn(4, 6)), model(x))
    with pytest.raises(exportkit.InputError, match="too large"):
        artifact(torch.randn(12, 6))


def test_ways_that_stay_apart_after_a_branch_that_joined():
    def compute(self, x):
        for layer in (self.a, self.b, self.a):
            if x.sum() > 0:
                x = layer(x)
        mask = None if x.mean() > 0.1 else x > 0
        return x if mask is None else x * mask

    check(Net(compute), rows(2), [*rows(1, 3, 4, 5), (torch.ones(2, 6),), (-torch.ones(2, 6),)], backends=["onnx"])
