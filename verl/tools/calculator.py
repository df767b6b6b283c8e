"""A calculator. It reads numbers and operators itself, and evaluates no Python."""

import math
import operator
import re
from fractions import Fraction
from typing import Any

from verl.tools.schemas import BadArguments

__all__ = ["calculator"]

_MAX_CHARACTERS, _MAX_BITS = 400, 4000
_TOKEN = re.compile(r"\d+(?:,\d{3})*(?:\.\d*)?|\.\d+|\*\*|\S")
_SPELLINGS = {"**": "^", "×": "*", "÷": "/", "−": "-"}
_BINDING = {"+": 1, "-": 1, "*": 2, "/": 2, "%": 2, "^": 4}
_SIGN_BINDING = 3
_OPERATORS: dict[str, Any] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": operator.mod,
}


def calculator(expression: str) -> str:
    """Work out arithmetic with + - * / % ^ and brackets."""
    if len(expression) > _MAX_CHARACTERS:
        raise BadArguments(f"an expression may have {_MAX_CHARACTERS} characters")
    tokens = [_SPELLINGS.get(token, token) for token in _TOKEN.findall(expression)][::-1]
    try:
        value = _evaluate(tokens, 0)
        if tokens:
            raise BadArguments(f"{tokens[-1]} is out of place")
        return str(value) if value.denominator == 1 else f"{float(value):.12g}"
    except ZeroDivisionError:
        raise BadArguments("division by zero") from None
    except (OverflowError, ValueError):
        raise BadArguments("the result is too large, or is no real number") from None


def _evaluate(tokens: list[str], binding: int) -> Fraction:
    """Take from the end of `tokens` all that binds more tightly than `binding`."""
    value = _operand(tokens)
    while tokens and _BINDING.get(tokens[-1], 0) > binding:
        sign = tokens.pop()
        if sign == "^":  # it groups from the right
            value = _power(value, _evaluate(tokens, _BINDING[sign] - 1))
        else:
            value = _OPERATORS[sign](value, _evaluate(tokens, _BINDING[sign]))
        if _bits(value) > _MAX_BITS:
            raise OverflowError
    return value


def _operand(tokens: list[str]) -> Fraction:
    token = tokens.pop() if tokens else "the end"
    if token in ("+", "-"):
        return _evaluate(tokens, _SIGN_BINDING) * (-1 if token == "-" else 1)
    if token == "(":
        value = _evaluate(tokens, 0)
        if not tokens or tokens.pop() != ")":
            raise BadArguments("a bracket is not closed")
        return value
    if not any(map(str.isdecimal, token)):
        raise BadArguments(f"{token} is where a number should be")
    return Fraction(token.replace(",", ""))


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    is_exact = exponent.denominator == 1 and _bits(base) * abs(exponent) <= _MAX_BITS
    return base**exponent.numerator if is_exact else Fraction(math.pow(base, exponent))


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())
