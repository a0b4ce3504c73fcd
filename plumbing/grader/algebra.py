"""Exact arithmetic for the grader: parse a LaTeX expression into a canonical sum of terms.

A term is a rational coefficient times powers of atoms. An atom is a variable, a prime radicand (i is the root of -1),
or an unevaluated subexpression such as sin(x). An ambiguous, unsupported or oversized expression raises ValueError.
"""

import math
import re
from collections.abc import Hashable, Iterable
from fractions import Fraction

Powers = frozenset[tuple[Hashable, Fraction]]
Sum = frozenset[tuple[Powers, Fraction]]
MAX_BITS, MAX_PRODUCTS, MAX_EXPANDED_POWER, MAX_FACTORIAL = 2048, 36, 6, 300
GREEK = r"\\(pi|infty|alpha|beta|gamma|delta|theta|lambda|mu|rho|sigma|tau|phi|omega|ell)"
FUNCTION = r"\\((arc)?(sin|cos|tan|cot|sec|csc)h?|ln|log|exp)"
TOKEN = r"\\[a-zA-Z]+|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]\d\d+|(?:[eE]-?|E\+|(?<=\.\d)e\+)\d+$)?|\S"
CLOSING_BRACKETS = {"(": ")", "{": "}"}  # [x] may denote the floor function
ONE, HALF = Fraction(1), Fraction(1, 2)


def make_constant(value: int | Fraction) -> Sum:
    return frozenset([(frozenset(), Fraction(value))] if value else [])


def make_atom(name: Hashable, exponent: Fraction = ONE) -> Sum:
    return frozenset([(frozenset([(name, exponent)]), ONE)])


def add_terms(terms: Iterable[tuple[Powers, Fraction]]) -> Sum:
    total: dict[Powers, Fraction] = {}
    for powers, coefficient in terms:
        total[powers] = total[powers] + coefficient if powers in total else coefficient
    return frozenset(item for item in total.items() if item[1])


def count_bits(value: int | Fraction) -> int:
    return max(abs(value.numerator), value.denominator).bit_length() - 1


def compute_bounded_power(base: int | Fraction, exponent: int) -> Fraction:
    if abs(exponent) * count_bits(base) > MAX_BITS:
        raise ValueError(f"the power exceeds MAX_BITS ({MAX_BITS})")
    return Fraction(base) ** exponent


def normalize_term(coefficient: Fraction, powers: Iterable[tuple[Hashable, Fraction]]) -> tuple[Powers, Fraction]:
    """Move integer powers of a prime into the coefficient, so that 2^(3/2) is 2 * 2^(1/2)."""
    exponents: dict[Hashable, Fraction] = {}
    for name, exponent in powers:
        exponents[name] = exponents[name] + exponent if name in exponents else exponent
    for name, exponent in exponents.items():
        if isinstance(name, int):
            coefficient, exponents[name] = coefficient * compute_bounded_power(name, math.floor(exponent)), exponent % 1
    return frozenset(item for item in exponents.items() if item[1]), coefficient


def multiply_sums(a: Sum, b: Sum) -> Sum:
    if len(a) * len(b) > MAX_PRODUCTS or any(count_bits(coefficient) > MAX_BITS for _, coefficient in (*a, *b)):
        raise ValueError(f"the product exceeds MAX_PRODUCTS ({MAX_PRODUCTS}) or MAX_BITS ({MAX_BITS})")
    return add_terms(normalize_term(x * y, [*p, *q]) for p, x in a for q, y in b)


def factorize_integer(n: int) -> list[int]:
    """Return the prime factors of `n` below 500, then the cofactor, which is split if it is a perfect square."""
    primes = []
    for prime in range(2, min(math.isqrt(n) + 1, 500)):
        while n % prime == 0:
            primes.append(prime)
            n //= prime
    return primes + ([math.isqrt(n)] * 2 if math.isqrt(n) ** 2 == n else [n]) * (n > 1)


def compute_power(base: Sum, exponent: Sum) -> Sum:
    if any(powers for powers, _ in exponent):
        return make_atom(("^", base, exponent))
    n = sum((coefficient for _, coefficient in exponent), Fraction(0))
    if not base:
        if n <= 0:
            raise ValueError(f"0 to the power {n} is undefined")
        return base
    if len(base) == 1:
        [(powers, coefficient)] = base
        scaled = [(name, inner * n) for name, inner in powers]
        if n.denominator == 1:
            return add_terms([normalize_term(compute_bounded_power(coefficient, int(n)), scaled)])
        if not powers and (coefficient > 0 or n.denominator % 2 or n == HALF):  # the root of x^2 is not x
            primes = [(p, n) for p in factorize_integer(abs(coefficient.numerator))]
            primes += [(p, -n) for p in factorize_integer(coefficient.denominator)]
            sign = [(-1, n if n == HALF else Fraction(n.numerator))] if coefficient < 0 else []
            return add_terms([normalize_term(ONE, primes + sign)])
    elif n.denominator == 1 and 0 <= n <= MAX_EXPANDED_POWER:
        return multiply_sums(base, compute_power(base, make_constant(n - 1))) if n else make_constant(1)
    elif n == -1 and len(base) == 2 and all(isinstance(p, int) and e == HALF for ps, _ in base for p, e in ps):
        # Rationalize the denominator: 1 / (a + b) = (a - b) / (a^2 - b^2).
        first, (powers, coefficient) = base
        conjugate = frozenset([first, (powers, -coefficient)])
        return multiply_sums(conjugate, compute_power(multiply_sums(base, conjugate), exponent))
    return make_atom(base, n) if n else make_constant(1)


def divide_sums(a: Sum, b: Sum) -> Sum:
    return multiply_sums(a, compute_power(b, make_constant(-1)))


def compute_factorial(value: Sum) -> Sum:
    n = next((coefficient for _, coefficient in value), Fraction(0))
    if value == make_constant(n) and n.denominator == 1 and 0 <= n <= MAX_FACTORIAL:
        return make_constant(math.factorial(int(n)))
    return make_atom(("!", value))


def compute_binomial(n: Sum, k: Sum) -> Sum:
    difference = add_terms([*n, *multiply_sums(make_constant(-1), k)])
    return divide_sums(compute_factorial(n), multiply_sums(compute_factorial(k), compute_factorial(difference)))


class Parser:
    """A recursive descent parser. `tokens` is a stack, with an empty string as the end marker."""

    def __init__(self, text: str):
        self.tokens = ["", *reversed(re.findall(TOKEN, text, re.ASCII))]

    def accept_token(self, *expected: str) -> str:
        return self.tokens.pop() if self.tokens[-1] in expected else ""

    def parse_sum(self, closing: str) -> Sum:
        terms, sign = [], self.accept_token("+", "-") or "+"
        while sign:
            product = self.parse_product()
            terms += [(powers, -coefficient if sign == "-" else coefficient) for powers, coefficient in product]
            sign = self.accept_token("+", "-")
        if (token := self.tokens.pop()) != closing:
            raise ValueError(f"expected {closing!r}, got {token!r}")
        return add_terms(terms)

    def parse_product(self) -> Sum:
        value = self.parse_implicit_product()
        while operator := self.accept_token("*", "/"):
            sign = make_constant(-1 if self.accept_token("-") else 1)
            if operator == "*":
                value = multiply_sums(value, self.parse_implicit_product())
            else:  # the divisor is a single factor, so the ambiguous 1/2x is rejected
                value = divide_sums(value, self.parse_factor())
            value = multiply_sums(value, sign)
        return value

    def parse_implicit_product(self, in_function: bool = False) -> Sum:
        value = self.parse_factor()
        while re.match(r"[a-zA-Z\\({]", self.tokens[-1]) and not (in_function and re.match(FUNCTION, self.tokens[-1])):
            value = multiply_sums(value, self.parse_factor())
        return value

    def parse_factor(self) -> Sum:
        value = self.parse_primary()
        if self.accept_token("!"):
            value = compute_factorial(value)
        if self.accept_token("^"):
            value = compute_power(
                value,
                multiply_sums(make_constant(-1), self.parse_primary())
                if self.accept_token("-")
                else self.parse_primary(),
            )
        return value

    def parse_argument(self) -> Sum:
        """Without braces, an argument of a fraction is one digit."""
        if self.tokens[-1].isdigit() and len(digits := self.tokens[-1]) > 1:
            self.tokens[-1:] = [digits[1:], digits[0]]
        return self.parse_primary()

    def is_function(self, name: str) -> bool:
        """Classify `name` before a parenthesis: f(x), T(n - 1) and u(5) are calls; a(b + c) and pi(5) are not."""
        numeric_argument = re.fullmatch(r"\(-?[\d.]+\)", "".join(reversed(self.tokens)).partition(")")[0] + ")")
        return name[0] in "fgh" or name[0].isupper() or bool(numeric_argument and name != r"\pi")

    def parse_primary(self) -> Sum:
        token = self.tokens.pop()
        if token in CLOSING_BRACKETS:
            return self.parse_sum(CLOSING_BRACKETS[token])
        if re.match(r"\.?[0-9]", token):
            digits, _, exponent = token.lower().partition("e")
            value = make_constant(
                Fraction(digits) * compute_bounded_power(10, int(exponent)) if exponent else Fraction(digits)
            )
            return make_atom(("base", value, self.parse_primary())) if self.accept_token("_") else value
        if token == r"\frac":
            return divide_sums(self.parse_argument(), self.parse_argument())
        if token == r"\binom":
            return compute_binomial(self.parse_argument(), self.parse_argument())
        if token == r"\sqrt":
            exponent = (
                divide_sums(make_constant(1), self.parse_sum("]")) if self.accept_token("[") else make_constant(HALF)
            )
            return compute_power(self.parse_primary(), exponent)
        if re.fullmatch(FUNCTION, token):
            base, is_bracketed = (
                self.parse_primary() if self.accept_token("_") else None,
                self.tokens[-1] in CLOSING_BRACKETS,
            )
            value = self.parse_primary() if is_bracketed else self.parse_implicit_product(True)
            if not is_bracketed and self.tokens[-1] == "/":
                raise ValueError(f"{token} x/y is ambiguous without parentheses")
            return make_atom((token, base, value))
        if not re.fullmatch(f"[a-zA-Z]|{GREEK}", token):
            raise ValueError(f"unsupported token {token!r}")
        if self.accept_token("_"):  # keep the subscript as text: ij in a_{ij} is not a product
            index = [self.tokens.pop()] if not self.accept_token("{") else list(iter(self.tokens.pop, "}"))
            token += "_" + " ".join(index)
        if self.tokens[-1] == "(" and self.is_function(token):
            return make_atom((token, self.parse_primary()))
        return make_atom(-1, HALF) if token == "i" else make_atom(token)


def parse_expression(text: str) -> Sum:
    try:
        return Parser(text).parse_sum("")
    except IndexError:
        raise ValueError(f"unexpected end of expression in {text!r}") from None
