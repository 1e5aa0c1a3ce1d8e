"""Arithmetic without `eval`. Numbers are exact fractions until a function such as `sqrt` makes them floats."""

import ast
import decimal
import math
import operator
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from fanloop import ToolError, tool

Number = Fraction | float

# Together these bound the work: so many operations, on numbers so large.
_MAX_CHARS = 2000
_MAX_DIGITS = 1000
_TOO_LARGE = 10**_MAX_DIGITS


def _power(base: Number, exponent: Number) -> Number:
    if isinstance(base, Fraction) and isinstance(exponent, Fraction) and exponent.denominator == 1:
        digits_each = math.log10(max(abs(base.numerator), base.denominator))
        if digits_each * abs(exponent) <= _MAX_DIGITS:
            return base**exponent.numerator
    return _inexact(math.pow(base, exponent)) if base else 0.0**exponent


def _inexact(value: Number) -> float:
    """For a value that is not zero, and must not silently become zero."""
    if -sys.float_info.min < value < sys.float_info.min:
        raise OverflowError
    return float(value)


def _whole(value: Number, most: int) -> int:
    if value != int(value) or not -most <= value <= most:
        raise ValueError
    return int(value)


def _round(value: Number, places: Number = 0) -> Number:
    """Halves go away from zero, as on paper. Python's own `round` takes them to the even side."""
    scale = Fraction(10) ** _whole(places, _MAX_DIGITS)
    rounded = math.floor(abs(Fraction(value)) * scale + Fraction(1, 2)) / scale
    return -rounded if value < 0 else rounded


def _factorial(value: Number) -> int:
    if value > _MAX_DIGITS:
        raise OverflowError
    return math.factorial(_whole(value, _MAX_DIGITS))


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
_FROM_MATH = "sqrt exp log log2 log10 sin cos tan asin acos atan radians degrees floor ceil"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(math, name) for name in _FROM_MATH.split()
}
_FUNCTIONS |= {"abs": abs, "min": min, "max": max, "round": _round, "factorial": _factorial}
_CONSTANTS = {"pi": math.pi, "e": math.e}
_SYNTAX = (
    f"Use numbers without commas or units, + - * / // % **, brackets, pi, e, and {', '.join(_FUNCTIONS)}. "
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
    if isinstance(value, float):
        return f"{value + 0:.15g}"
    if value.denominator == 1:
        return str(value)
    return f"{decimal.Context(prec=28).divide(value.numerator, value.denominator):g}"


def _evaluate(node: ast.expr, source: bytes) -> Number:
    value: Any
    match node:
        case ast.Constant(int() as value) if not isinstance(value, bool):
            pass
        case ast.Constant(float()):
            # From its digits, since the parser has rounded it to binary.
            mantissa, _, exponent = (
                source[node.col_offset : node.end_col_offset].decode().lower().partition("e")
            )
            value = Fraction(mantissa) * _power(Fraction(10), Fraction(exponent or 0))
        case ast.Name(name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(operand, source))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(left, source), _evaluate(right, source))
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*[_evaluate(argument, source) for argument in arguments])
        case _:
            raise SyntaxError
    if not abs(value) < _TOO_LARGE:
        raise OverflowError
    if isinstance(value, float):
        return value
    return _inexact(value) if value.denominator > _TOO_LARGE else Fraction(value)
