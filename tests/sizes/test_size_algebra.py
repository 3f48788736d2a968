"""Symbolic sizes against plain ints."""

import itertools
import math
import operator
import pickle
import random

import pytest

from shardwise.ir.layout.conditions import Condition, Equations
from shardwise.ir.layout.size_text import parse_size
from shardwise.ir.layout.sizes import Size, Symbol, applied, at, gcd, piece, quotient

SYMBOLS = {name: Symbol(name, n, n) for name, n in {"s0": 4, "s1": 12, "s10": 4, "s11": 12}.items()}
ROWS, LENGTH, OTHER_ROWS, OTHER_LENGTH = map(Size.of, SYMBOLS.values())
POINTS = [{"s0": rows, "s1": length} for rows, length in itertools.product((2, 3, 7), (2, 5, 12, 31))]


def random_function(generator, depth):
    if not depth:
        leaf = generator.choice([0, 1, 1, 0, 2, 3, 4])
        return lambda *sizes: (*sizes, 1, 2, 6)[leaf]
    first, second = random_function(generator, depth - 1), random_function(generator, generator.randrange(depth))
    divide, by = generator.choice([operator.floordiv, operator.mod, piece]), generator.choice([2, 3, 4, 6])
    combine = generator.choice([operator.add, operator.sub, operator.mul, None, None])
    return lambda *sizes: combine(first(*sizes), second(*sizes)) if combine else divide(first(*sizes), by)


def test_random_expressions_have_the_values_of_ints_and_survive_text_and_pickling():
    generator, symbolic = random.Random(0), 0
    for _ in range(400):
        function = random_function(generator, 4)
        size = function(ROWS, LENGTH)
        assert [at(size, point) for point in POINTS] == [function(*point.values()) for point in POINTS]
        assert parse_size(str(size), SYMBOLS) == size == pickle.loads(pickle.dumps(size))
        symbolic += type(size) is Size
    assert symbolic > 200


def test_what_divides_does_so_at_every_size():
    generator = random.Random(1)
    for _ in range(200):
        a, b, c = (random_function(generator, 2)(ROWS, LENGTH) for _ in range(3))
        if 0 not in (a, b, c):
            assert quotient(a * b, b) == a
            common = gcd(a * c, b * c)
            assert quotient(a * c, common) * common == a * c and quotient(b * c, common) * common == b * c
    assert gcd(4 * ROWS * (LENGTH - 1), 6 * (LENGTH - 1)) == 2 * LENGTH - 2
    assert LENGTH % 2 != 0 and ROWS != 4 and (LENGTH + 1) // 2 // 2 == (LENGTH + 1) // 4


def test_a_size_never_passes_for_its_value():
    for use in (int, float, range, math.sqrt):
        with pytest.raises(TypeError):
            use(LENGTH)


def solved(first, second, **options):
    equations = Equations()
    equations.assume([Condition(applied("==", first, second))], **options)
    return equations


def test_equations_give_equal_sizes_one_form():
    assert solved(LENGTH % 4, 0)(LENGTH) % 4 == 0
    same = solved(ROWS * (LENGTH - 1), OTHER_ROWS * (OTHER_LENGTH - 1))
    assert (same(OTHER_ROWS), same(OTHER_LENGTH)) == (ROWS, LENGTH)
    assert solved(ROWS * LENGTH, 48)(LENGTH) == LENGTH
    assert solved(ROWS * LENGTH, 48, must_solve=True)(ROWS * LENGTH) == 48


@pytest.mark.parametrize("text", ["__import__('os')", "s0.real", "open", "s0 +", "[s0]", "9" * 3000, "lambda: 0"])
def test_text_from_a_file_is_only_ever_a_size(text):
    with pytest.raises(ValueError, match="not a size"):
        parse_size(text)
