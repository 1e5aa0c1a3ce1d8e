"""Arithmetic without `eval`.

Numbers are exact fractions until a function such as `sqrt` makes them floats. The helpers raise the
built-in errors that `math` would, and `calculator` puts each into words for the model.
"""

import ast
import decimal
import math
import operator
import sys
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

from fanloop import ToolError, tool

Number = Fraction | float

# Together these bound the work: so many operations, on numbers so large.
_MAX_CHARS = 2000
_MAX_DIGITS = 1000
_TOO_LARGE = 10**_MAX_DIGITS
_FLOAT_DIGITS = 15  # that can be trusted


def _power(base: Number, exponent: Number) -> Number:
    """Exact where the result has few enough digits, and otherwise a float."""
    if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
        digits_each = math.log10(max(abs(base.numerator), base.denominator))
        if digits_each * abs(exponent) <= _MAX_DIGITS:
            return base**exponent.numerator
    if base == 0:
        return 0.0**exponent
    return _nonzero_float(math.pow(base, exponent))


def _nonzero_float(value: Number) -> float:
    """For a value that is not zero, and must not silently become zero."""
    if -sys.float_info.min < value < sys.float_info.min:
        raise OverflowError
    return float(value)


def _integer(value: Number) -> int:
    """For an argument that must be a small whole number."""
    if value != int(value) or not -_MAX_DIGITS <= value <= _MAX_DIGITS:
        raise ValueError
    return int(value)


def _round_by(rule: Callable[[Fraction], Fraction | int], value: Number, /) -> Number:
    """A float counts as it would be shown, or the floor of `log(1000, 10)` would be 2."""
    if isinstance(value, Fraction):
        return Fraction(rule(value))
    if abs(value) >= 10**_FLOAT_DIGITS:
        return value  # its last digits are unknown, and must not pass for exact
    return Fraction(rule(Fraction(_format(value))))


def _round(value: Number, places: Number = 0) -> Number:
    """Halves go away from zero, as on paper. Python's own `round` takes them to the even side."""
    scale = Fraction(10) ** _integer(places)

    def half_away_from_zero(exact: Fraction) -> Fraction:
        rounded = math.floor(abs(exact) * scale + Fraction(1, 2)) / scale
        return -rounded if exact < 0 else rounded

    return _round_by(half_away_from_zero, value)


def _log(value: Number, base: Number = math.e) -> float:
    return _natural_log(value) / _natural_log(base)


def _natural_log(value: Number) -> float:
    """`math.log` takes an integer of any size, but makes a float of a fraction."""
    if isinstance(value, float) or sys.float_info.min < value < sys.float_info.max:
        return math.log(value)
    return math.log(value.numerator) - math.log(value.denominator)


def _factorial(value: Number) -> int:
    if value > _MAX_DIGITS:
        raise OverflowError
    return math.factorial(_integer(value))


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_FROM_MATH = "sqrt exp sin cos tan asin acos atan radians degrees"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in _FROM_MATH.split()},
    "log": _log,
    "log2": lambda value: _log(value, 2),
    "log10": lambda value: _log(value, 10),
    "floor": partial(_round_by, math.floor),
    "ceil": partial(_round_by, math.ceil),
    "abs": abs,
    "min": min,
    "max": max,
    "round": _round,
    "factorial": _factorial,
}
_PERIODIC = (math.sin, math.cos, math.tan, operator.mod)
# These give zero only for a zero.
_NEVER_ZERO = (operator.mul, operator.truediv, math.sqrt, math.exp, math.sin, math.tan)
_CONSTANTS = {"pi": math.pi, "e": math.e}
_SYNTAX = (
    "Use numbers without commas or units, + - * / // % **, brackets, pi, e, and "
    f"{', '.join(_FUNCTIONS)}. "
    "Angles are in radians, log is natural unless given a base, and % is the remainder."
)


@tool(read_only=True, description=f"Evaluate an arithmetic expression. {_SYNTAX}")
def calculator(expression: str) -> str:
    """Evaluate an arithmetic expression.

    Args:
        expression: Such as `(17.5 + 4) * 2 ** 10`.
    """
    if len(expression) > _MAX_CHARS:
        raise ToolError(f"The expression is longer than {_MAX_CHARS} characters.")
    # To Python ^ is exclusive or, and # would silently drop the rest.
    source = " ".join(expression.split()).replace("^", "**")
    try:
        if "#" in source:
            raise SyntaxError
        value = _evaluate(ast.parse(source, mode="eval").body, source.encode())
    except SyntaxError:
        raise ToolError(f"That is not an arithmetic expression. {_SYNTAX}") from None
    except (RecursionError, MemoryError):
        raise ToolError("The expression is nested too deeply. Work it out in parts.") from None
    except ZeroDivisionError:
        raise ToolError("Division by zero.") from None
    except OverflowError:
        raise ToolError(
            "A number is too large or too small to work with. Try logarithms."
        ) from None
    except ValueError:
        raise ToolError(
            "A function or a power got a value for which it has no real result."
        ) from None
    except TypeError:
        raise ToolError("A function got the wrong number of arguments.") from None
    return _format(value)


def _format(value: Number) -> str:
    if isinstance(value, float):
        return f"{value + 0:.{_FLOAT_DIGITS}g}"  # adding zero turns -0.0 into 0.0
    if value.denominator == 1:
        return str(value)
    return f"{decimal.Context(prec=28).divide(value.numerator, value.denominator):g}"


def _evaluate(node: ast.expr, source: bytes) -> Number:
    """The value of a node, if its kind is allowed. A node's offsets count bytes of `source`."""
    match node:
        case ast.Constant(int() as integer) if not isinstance(integer, bool):
            return _bounded(integer)
        case ast.Constant(float()):
            # From its digits, since the parser has rounded it to binary.
            return _bounded(_parse_decimal(source[node.col_offset : node.end_col_offset].decode()))
        case ast.Name(name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            function = _OPERATORS[type(op)]
            arguments = [operand]
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            function = _OPERATORS[type(op)]
            arguments = [left, right]
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            function = _FUNCTIONS[name]
        case _:
            raise SyntaxError
    values = []
    for argument in arguments:  # on Python 3.11 a comprehension would halve the possible depth
        values.append(_evaluate(argument, source))
    return _bounded(_apply(function, values))


def _apply(function: Callable[..., Number], values: list[Number]) -> Number:
    """Refuse a float that has lost all of its digits."""
    result = function(*values)
    if isinstance(result, float):
        if function in _PERIODIC and abs(values[0]) >= 10**_FLOAT_DIGITS:
            raise OverflowError
        if function in _NEVER_ZERO and all(values):
            return _nonzero_float(result)
    return result


def _parse_decimal(digits: str) -> Number:
    mantissa, _, exponent = digits.lower().partition("e")
    return Fraction(mantissa) * _power(Fraction(10), Fraction(exponent or 0))


def _bounded(value: Number | int) -> Number:
    """Keep every number small enough that the next operation on it is quick."""
    if not abs(value) < _TOO_LARGE:
        raise OverflowError
    if isinstance(value, float):
        return value
    if value.denominator > _TOO_LARGE:
        return _nonzero_float(value)
    return Fraction(value)
