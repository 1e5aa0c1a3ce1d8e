from contextlib import suppress
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tool_support import use

from fanloop import ToolError
from fanloop.testing import call
from fanloop_tools import calculator


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("0.1 + 0.2 - 0.3", "0"),
        ("2 ^ 10 + 1", "1025"),
        ("-2 ** 2", "-4"),
        ("2 ** 100", "1267650600228229401496703205376"),
        ("1234567890123456789.25 * 2", "2469135780246913578.5"),
        (" 7 // 2 +\n7 % 2 + 1e3", "1004"),
        ("1 / 3 * 3", "1"),
        ("round(2.675, 2) + round(-0.5)", "1.68"),
        ("sqrt(2) ** 2 + log(8, 2) + cos(pi)", "4"),
        ("factorial(20) / max(1, abs(-2))", "1216451004088320000"),
        ("round(1.0001 ** 10000, 4)", "2.7181"),
        ("floor(log(1000, 10))", "3"),
        ("ceil(sqrt(2) ** 2)", "2"),
        ("round(sqrt(2.675 ** 2), 2)", "2.68"),
        ("floor(pi * 1e20)", "3.14159265358979e+20"),
        ("floor(log10(factorial(400)))", "868"),
        ("log10(1e-400)", "-400"),
        ("0 * pi + sin(0) + log(1)", "0"),
        ("+".join(["1"] * 300), "300"),
    ],
)
def test_results(expression, expected):
    assert calculator(expression) == expected


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        *[
            (text, "too large")
            for text in ["9**9**9", "1e999999999", "factorial(10**9)", "10**999 * 10**999"]
        ],
        *[
            (text, "too small")
            for text in ["1e-999999999", "0.1**5000 * 10**999", "1e-900 * 1e-900"]
        ],
        *[(text, "too small") for text in ["sqrt(1e-400)", "exp(-1000)", "pi * 1e-200 * 1e-200"]],
        *[(text, "too large") for text in ["sin(10 ** 30)", "(10 ** 20 + 1) % sqrt(4)"]],
        *[(text, "no real result") for text in ["log(0)", "log(-2)"]],
        *[(text, "no real result") for text in ["sqrt(-1)", "(-8) ** 0.5", "factorial(2.5)"]],
        *[
            (text, "not an arithmetic")
            for text in ["", "1,000 + 1", "True + 1", "2j", "1 # 2", "1 << 9", "(1).real"]
        ],
        *[
            (text, "not an arithmetic")
            for text in ["__import__('os')", "'a' * 9", "[1] * 9", "round(1, places=2)"]
        ],
        ("1 / 0", "Division by zero"),
        ("sqrt(1, 2)", "number of arguments"),
        ("-" * 1999 + "1", "nested too deeply"),
        ("1" * 2001, "longer than"),
    ],
)
def test_refusals(expression, cause):
    with pytest.raises(ToolError, match=cause):
        calculator(expression)


@given(
    st.lists(
        st.sampled_from([*"019.e+-*/%(),^ \0é", "**", "999", "round(", "exp(", "log("]), max_size=14
    )
)
def test_any_text_gives_a_number_or_a_reason(pieces):
    with suppress(ToolError):
        assert isinstance(Fraction(calculator("".join(pieces))), Fraction)


async def test_the_model_gets_results_and_reasons():
    calls = [call("calculator", expression=text) for text in ("6 * 7", "1 / 0")]
    assert await use([calculator], *calls) == ["42", "error: Division by zero."]
