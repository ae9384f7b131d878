"""Turns the text of an expression into a Python syntax tree, and words errors that point into that text."""

import ast
import keyword
import re

from poolcli.errors import UsageError

MAX_LENGTH = 10_000  # characters
MAX_DEPTH = 100  # levels of operators, calls and parentheses
DEPTH_CAUSE = f"exceeds the maximum depth of {MAX_DEPTH} nested operations; split the expression into several steps"

_MAX_QUOTED_LENGTH = 60  # characters of the expression, or of a part of it, in a message
_WHITESPACE_TO_SPACE = str.maketrans("\t\n\r\f\v", "     ")
_TOKEN_PATTERN = re.compile(
    r"""(?P<name>[A-Za-z_]\w*)
    |(?P<number>\.?\d(?:[eE][+-]\d|[\w.])*)
    |(?P<unsupported>&&|\|\||<<|>>|<>|=>|=<|===|\.[A-Za-z_]\w*|"[^"]*"|'[^']*')
    |(?P<operator>[<>=!]=|[-+*/%<>&|~(),\[\] ])
    |(?P<character>.)""",
    re.VERBOSE | re.ASCII | re.DOTALL,
)
_CONDITIONAL_REMEDY = "write where(condition, a, b)"
_TOKEN_REMEDIES = {
    **dict.fromkeys(("and", "&&"), "write &, as in (x > 1) & (x < 5)"),
    **dict.fromkeys(("or", "||"), "write |, as in (x < 1) | (x > 5)"),
    **dict.fromkeys(("not", "!"), "write ~, as in ~(x > 1)"),
    **dict.fromkeys(("if", "else", "?"), _CONDITIONAL_REMEDY),
    **dict.fromkeys(("is", "==="), "write =="),
    **dict.fromkeys(("<<", ">>"), "multiply or divide by a power of 2"),
    "=": "write == to compare; there are no assignments or keyword arguments",
    "^": "write ** for a power, or != for the exclusive or of two conditions",
    "in": "write isin(x, [1, 2, 3])",
    "<>": "write !=",
    "=>": "write >=",
    "=<": "write <=",
    "True": "write 1",
    "False": "write 0",
    "None": "write nan",
}


class ExpressionSource:
    """The `text` of an expression, with its syntax tree. Indices into `text` start at 0."""

    def __init__(self, text: str) -> None:
        self.text = text.translate(_WHITESPACE_TO_SPACE)
        self._indent = len(self.text) - len(self.text.lstrip(" "))  # Python's parser rejects leading spaces

    def parse_tree(self) -> ast.expr:
        """Return the syntax tree, or raise UsageError if the text has an unsupported token or invalid syntax."""
        if self._indent == len(self.text):
            raise UsageError("the expression is empty; expected one such as 'x > 0.5'")
        if len(self.text) > MAX_LENGTH:
            cause = f"exceeds the maximum length of {MAX_LENGTH} characters; split the expression into several steps"
            raise self.make_error(MAX_LENGTH, len(self.text), cause)
        self._validate_tokens()
        self._validate_brackets()
        try:
            return ast.parse(self.text[self._indent :], mode="eval").body
        except SyntaxError as error:
            raise self._convert_syntax_error(error) from None
        except MemoryError, RecursionError:  # how Python's parser reports a stack overflow
            raise self.make_error(self._indent, len(self.text), DEPTH_CAUSE) from None

    def is_parenthesized(self, node: ast.expr) -> bool:
        """Return whether `node` is directly enclosed in parentheses."""
        start, stop = self._get_span(node)
        return self.text[:start].rstrip().endswith("(") and self.text[stop:].lstrip().startswith(")")

    def make_node_error(self, node: ast.expr, cause: str) -> UsageError:
        """Return the error whose subject is the text of `node`, and whose predicate is `cause`."""
        return self.make_error(*self._get_span(node), cause)

    def make_error(self, start: int, stop: int, cause: str) -> UsageError:
        """Return the error whose subject is the text from index `start` to `stop`, and whose predicate is `cause`."""
        return UsageError(
            f"in the expression {_quote_text(self.text)}, at character {start + 1}: "
            f"{_quote_text(self.text[start:stop])} {cause}"
        )

    def _get_span(self, node: ast.expr) -> tuple[int, int]:
        return self._indent + node.col_offset, self._indent + (node.end_col_offset or 0)

    def _validate_tokens(self) -> None:
        for match in _TOKEN_PATTERN.finditer(self.text):
            if cause := _find_token_fault(match.group(), match.lastgroup):
                raise self.make_error(*match.span(), cause)

    def _validate_brackets(self) -> None:
        open_indices: list[int] = []
        for index, character in enumerate(self.text):
            if character in "([":
                open_indices.append(index)
                if len(open_indices) > MAX_DEPTH:
                    raise self.make_error(index, len(self.text), DEPTH_CAUSE)
            elif character in ")]":
                opening_bracket = "(" if character == ")" else "["
                if not open_indices or self.text[open_indices.pop()] != opening_bracket:
                    raise self.make_error(index, index + 1, f"has no matching '{opening_bracket}'")
        if open_indices:
            raise self.make_error(open_indices[-1], open_indices[-1] + 1, "is never closed")

    def _convert_syntax_error(self, error: SyntaxError) -> UsageError:
        stop = len(self.text.rstrip())
        start = self._indent + (error.offset or 0) - 1
        if not error.offset or start >= stop:
            return self.make_error(stop - 1, stop, "ends the expression too early; add the missing operand")
        if "too complex" in error.msg:
            return self.make_error(self._indent, stop, DEPTH_CAUSE)
        return self.make_error(start, stop, "is invalid syntax; check for a missing operator, operand or comma")


def _find_token_fault(token: str, token_kind: str | None) -> str | None:
    """Return why `token`, which matched the group `token_kind` of _TOKEN_PATTERN, is invalid; None if it is valid."""
    if token in _TOKEN_REMEDIES:
        return f"is not supported; {_TOKEN_REMEDIES[token]}"
    if token_kind == "number":
        return _find_number_fault(token)
    if token_kind == "operator" or (token_kind == "name" and not keyword.iskeyword(token)):
        return None
    if token[0] in "'\"":
        return "is not supported: an expression has no strings; remove the quotes"
    if token[0] == "." and len(token) > 1:
        return "is not supported: an expression has no attributes; call a function by its name alone, as in mean(x)"
    if not token.isascii():
        return f"(U+{ord(token):04X}) is not an ASCII character; retype it"
    return "is not part of the expression language; remove it"


def _find_number_fault(token: str) -> str | None:
    """Return why `token`, which starts with a digit or a decimal point, is no valid number; None if it is one."""
    try:
        value = float(token)
    except ValueError:
        return "is not a decimal number; write a product with *, as in 2 * x"
    if value == float("inf"):
        return "exceeds the range of float64; write inf for infinity"
    if re.fullmatch(r"0[\d_]*", token) and value:
        return "has a leading zero; remove it"
    return None


def _quote_text(text: str) -> str:
    """Return `text` in quotes, with control characters escaped, and truncated if it is long."""
    return repr(text if len(text) <= _MAX_QUOTED_LENGTH else text[: _MAX_QUOTED_LENGTH - 3] + "...")
