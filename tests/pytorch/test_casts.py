"""`cast` gives the bits of `Tensor.to`, and of exact arithmetic where that rounds twice."""

import math
from fractions import Fraction

import numpy as np
import pytest
import tensorsplice as ts
import torch
from oracle import assert_same_bits
from tensorsplice import ops

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTEGERS = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
# PyTorch takes these to 16 bits by way of float32, which does not hold all of their values.
WIDE = ["float64", "int32", "uint32", "int64", "uint64"]
QUIET_NAN = {
    "float16": 0x7E00,
    "bfloat16": 0x7FC0,
    "float32": 0x7FC0_0000,
    "float64": 0x7FF8_0000_0000_0000,
}


def from_bits(patterns, name):
    return torch.from_numpy(patterns).view(getattr(torch, name))


def limits(name):
    return (0, 1) if name == "bool" else (int(np.iinfo(name).min), int(np.iinfo(name).max))


def floats(rng, name):
    """Every value of 16 bits. Of wider types, any bits, and values at and beside ties."""
    every = np.arange(1 << 16, dtype=np.uint16)
    if name in ("float16", "bfloat16"):
        return from_bits(every, name)
    word = np.dtype(f"u{np.dtype(name).itemsize}")
    found = [np.frombuffer(rng.bytes(2001 * word.itemsize), word).view(name)]
    found.append(np.array([0.0, -0.0, np.inf, -np.inf, 65519.99, 65520, -65520], name))
    singles = rng.integers(1 << 32, size=1000, dtype=np.uint32)
    for narrow, some in [("float16", every[::37]), ("bfloat16", every[::37]), ("float32", singles)]:
        low, high = (from_bits(each, narrow).double() for each in (some.copy(), some + 1))
        ties = ((low + high) / 2).to(getattr(torch, name)).numpy()
        ties = ties[np.isfinite(ties)]
        found += [ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)]
    return torch.from_numpy(np.concatenate(found))


def integers(rng, least, most):
    """The ends of the range, values of every size, and each float type's ties and neighbours."""
    values = [least, most, 0, 1, 65519, 65520]
    for size in range(1, 65):
        values += [int(each) >> (64 - size) for each in rng.integers(2**64, size=8, dtype="u8")]
        for digits in (8, 11, 24, 53):
            half = 1 << max(size - 1 - digits, 0)
            values += [(1 << size - 1) + odd * half + off for odd in (1, 3) for off in (-1, 0, 1)]
    return [value for each in values for value in (each, -each) if least <= value <= most]


def sample(rng, name):
    if name in FLOATS:
        return floats(rng, name)
    return torch.from_numpy(np.array(integers(rng, *limits(name)), name))


def rounded_once(value, dtype):
    """The nearest value of the dtype, ties to even, as a Python float."""
    if value == 0 or not math.isfinite(value):
        return float(value)
    info, size = torch.finfo(dtype), abs(Fraction(value))
    # The denominator is a power of two, so this is the floor of the logarithm.
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    step = max(Fraction(2) ** exponent, Fraction(info.tiny)) * Fraction(info.eps)
    nearest = round(size / step) * step
    return math.copysign(math.inf if nearest > info.max else nearest, value)


def expected_cast(values, source, target):
    dtype = getattr(torch, target)
    if source == target:
        return values
    if source in WIDE and dtype.itemsize == 2:
        exact = [rounded_once(value, dtype) for value in values.tolist()]
        values = torch.tensor(exact, dtype=torch.float64)
    quiet = from_bits(np.array([QUIET_NAN[target]], f"u{dtype.itemsize}"), target)
    return quiet.where(values.to(dtype).isnan(), values.to(dtype))


@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("source", FLOATS + INTEGERS)
def test_a_cast_to_a_float_rounds_once_to_nearest_even(client, rng, source, target):
    values = sample(rng, source)
    expected = expected_cast(values, source, target)
    assert_same_bits(client.cast(values, target), expected)
    # Narrow columns of a wider output take other routines than one long run does.
    for width in (1, 3, 17, 67):
        rows = len(values) // width
        given, wanted = (each[: rows * width].reshape(rows, width) for each in (values, expected))
        joined = client.concat([ops.cast(given, target), wanted], axis=1)
        assert_same_bits(joined, torch.cat([wanted, wanted], 1))


@pytest.mark.parametrize(
    ("value", "source", "target", "once"),
    [
        (1 + 2**-11 + 2**-40, torch.float64, torch.float16, 1 + 2**-10),
        (1 + 2**-8 + 2**-40, torch.float64, torch.bfloat16, 1 + 2**-7),
        (2**40 + 2**32 + 1, torch.int64, torch.bfloat16, 2**40 + 2**33),
    ],
)
def test_a_value_just_past_a_tie_is_not_rounded_to_it_first(client, value, source, target, once):
    given = torch.tensor([value], dtype=source)
    assert given.float().to(target).item() < once
    assert_same_bits(client.cast(given, target), torch.tensor([once], dtype=target))


@pytest.mark.parametrize("middle", FLOATS)
@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("source", ["float16", "bfloat16", "float32", "int16"])
def test_two_casts_in_a_program_round_twice(client, rng, source, middle, target):
    values = sample(rng, source)
    values = values[~values.isnan()]
    expected = values.to(getattr(torch, middle)).to(getattr(torch, target))
    assert_same_bits(client.cast(ops.cast(values, middle), target), expected)


@pytest.mark.parametrize("target", INTEGERS)
@pytest.mark.parametrize("source", INTEGERS)
def test_an_integer_is_kept_if_it_fits_and_else_refused(client, rng, source, target):
    (low, high), (least, most) = limits(source), limits(target)
    values = torch.from_numpy(np.array(integers(rng, max(low, least), min(high, most)), source))
    assert_same_bits(client.cast(values, target), values.to(getattr(torch, target)))
    for misfit in (value for value in (least - 1, most + 1) if low <= value <= high):
        with pytest.raises(ts.InvalidArgument, match=f"{misfit} at position 1, .* fit {target}"):
            client.cast(np.array([0, misfit], source), target)
