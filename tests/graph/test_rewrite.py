"""A rewritten graph keeps everything that its callbacks leave alone, and the interpreter runs it."""

import torch
from torch.testing import assert_close

from shardwise.ir.builder import Builder
from shardwise.ir.execute import last_uses
from shardwise.ir.graph import Node, TensorType
from shardwise.ir.interpret import interpret
from shardwise.ir.layout.conditions import Condition
from shardwise.ir.layout.sizes import Size, Symbol
from shardwise.ir.rewrite import Rewriter

aten = torch.ops.aten
X, TWOS = torch.arange(4.0), torch.full((4,), 2.0)
VECTOR = TensorType.of(X)


def example():
    """Returns -(x * 2), and writes x * 2 to x."""
    builder = Builder()
    x = builder.new_input(VECTOR)
    builder.source = "first line"
    doubled = builder.emit(aten.mul.Tensor, VECTOR, x, builder.constant(TWOS, VECTOR))
    builder.source = "second line"
    builder.graph.outputs = [builder.emit(aten.neg.default, VECTOR, doubled)]
    builder.graph.writes = {x: doubled}
    builder.graph.conditions = [Condition(Size.of(Symbol("n", 4, 4)), "first line")]
    return builder.graph


def run(graph, **hooks):
    tensors = {graph.inputs[0]: X} | graph.constants
    interpret(graph.nodes, tensors, **hooks)
    return tensors


def test_a_copy_is_equal_and_shares_no_node():
    graph = example()
    graph.nodes[0].draw = 7
    rewriter = Rewriter(graph)
    copy = rewriter.rewrite()
    copy.verify()
    assert (copy.fingerprint, copy.conditions) == (graph.fingerprint, graph.conditions)
    assert [node.source for node in copy.nodes] == ["first line", "second line"]
    assert set(copy.nodes).isdisjoint(graph.nodes)
    assert rewriter.copied_from[copy.outputs[0]] is graph.outputs[0]


def test_a_replacement_reaches_readers_and_writes_and_leaves_the_original_alone():
    graph = example()
    before = str(graph)
    rewriter = Rewriter(graph)

    def replace(node):
        if node.op is not aten.mul.Tensor:
            return None
        rewriter.new_input(VECTOR)
        return [rewriter.emit(aten.add.Tensor, VECTOR, node.args[0], rewriter.constant(TWOS + 1, VECTOR))]

    new = rewriter.rewrite(replace)
    new.verify()
    tensors = run(new)
    assert_close([tensors[new.outputs[0]], tensors[new.writes[new.inputs[0]]]], [-(X + 3), X + 3])
    assert new.nodes[0].source == "first line"
    assert str(graph) == before


def test_a_write_goes_to_the_new_input_and_not_to_its_substitute():
    graph = example()
    rewriter = Rewriter(graph)
    x = rewriter.replace_input(0, VECTOR)
    rewriter.substitute(graph.inputs[0], rewriter.emit(aten.neg.default, VECTOR, x))
    new = rewriter.rewrite()
    new.verify()
    assert list(new.writes) == new.inputs == [x]
    assert_close(run(new)[new.outputs[0]], X * 2)


def test_equal_views_are_merged_only_on_request():
    graph = example()
    views = [Node(aten.reshape.default, (graph.inputs[0], [2, 2]), {}, [VECTOR.reshaped([2, 2])]) for _ in range(2)]
    graph.nodes += views
    graph.outputs = [view.values[0] for view in views]
    assert len(set(Rewriter(graph).rewrite().outputs)) == 2
    assert len(set(Rewriter(graph, merge_views=True).rewrite().outputs)) == 1


def test_the_interpreter_takes_other_kernels():
    graph = example()
    tensors = run(graph, kernel_for={graph.nodes[0]: torch.sub}.get)
    assert_close(tensors[graph.outputs[0]], 2 - X)


def test_the_interpreter_frees_a_value_only_after_its_hook():
    graph = example()
    graph.writes = {}
    tensors, held = {graph.inputs[0]: X} | graph.constants, []
    interpret(graph.nodes, tensors, after=lambda node: held.append(len(tensors)), free_after=last_uses(graph))
    assert held == [3, 2]
    assert list(tensors) == graph.outputs
