"""The steps of --then: which commands and options they take, and how their text is parsed."""

import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from poolcli.errors import Option, UsageError, add_step_context, find_similar_name
from poolcli.options.reducers import REDUCERS
from poolcli.options.table import OPTIONS, Keywords

MAX_STEP_COUNT = 64

WINDOW_KINDS = ("kernel", "voxel_size", "global_", "size")
WINDOW_MODIFIERS = ("axes", "sliding", "stride", "padding", "dilation", "ceil")
_VALUE_KEYWORDS = ("mask", "ignore", "fill", "dtype")
_REDUCER_KEYWORDS = (
    *(*WINDOW_KINDS, "like", "shape", "radius", *WINDOW_MODIFIERS, "transform", *_VALUE_KEYWORDS),
    *("count_include_pad", "divisor", "power", "ddof", "q", "labels", "not_labels"),
)
_KEYWORDS_BY_COMMAND = {
    "resample": ("voxel_size", "shape", "like", "axes", "interpolation", "transform", *_VALUE_KEYWORDS, "not_labels"),
    "smooth": ("sigma", "fwhm", "axes", *_VALUE_KEYWORDS, "not_labels"),
    "calc": ("var", *_VALUE_KEYWORDS),
    "convert": _VALUE_KEYWORDS,
    "stats": ("by", "stats", "wide", "label_names", "units", "labels", "mask", "ignore", "ddof"),
}
# Options of a whole job that describe its input. All its others describe its output or its run.
_JOB_INPUT_KEYWORDS = ("select", "crop_to", "margin", "orient", "stack", "across", "spacing", "axis_names")
_SINGLE_STEP_KEYWORDS = ("indices", "return_indices", "index_format", "lost_labels")
_REDUCER_NAMES = {name: reducer.name for reducer in REDUCERS.values() for name in (reducer.name, *reducer.aliases)}


class Step:
    """One step of `then=`: a `command` with its window and value `options`. `calc` takes its `expression` second.

    >>> Step("max", radius=8)
    Step('max', radius=8)
    """

    def __init__(self, command: str, expression: str | None = None, **options: Any) -> None:
        self.command = command
        self.expression = expression
        self.options = options

    def __repr__(self) -> str:
        arguments = [self.command] if self.expression is None else [self.command, self.expression]
        keywords = [f"{keyword}={value!r}" for keyword, value in self.options.items()]
        return f"Step({', '.join([*map(repr, arguments), *keywords])})"


def format_step_name(index: int, command: str) -> str:
    """Return the name in errors of the step at `index`. It omits the options, which may hold a URL's credentials."""
    return f"step {index + 1} ({command})"


def list_then_steps(keywords: Keywords) -> list[Any]:
    """Return the unparsed values of the option `then`, which may be one step or a list."""
    value = keywords.get("then")
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def parse_then(keywords: Keywords, parse_words: Callable[[Sequence[str]], list[str]]) -> list[Keywords]:
    """Return the unparsed options of each step of `then`, with its command under "command" or "reducer".

    `parse_words` is applied to the words of each step that is text, before any of them can appear in an error.
    """
    values = list_then_steps(keywords)
    if len(values) >= MAX_STEP_COUNT:
        raise UsageError(t"{Option('then')} takes at most {MAX_STEP_COUNT - 1} steps, not {len(values)}")
    for keyword in _SINGLE_STEP_KEYWORDS:
        if values and keywords.get(keyword):
            raise UsageError(t"{Option(keyword)} describes a single step, so it does not go with {Option('then')}")
    steps: list[Keywords] = []
    for index, value in enumerate(values, start=1):
        with add_step_context(f"step {index + 1}"):
            step = value if isinstance(value, Step) else None
            words = [] if step else parse_words(_split_words(value))
            command = _parse_command(step.command if step else words[0])
        with add_step_context(format_step_name(index, command)):
            step = step or _parse_step_words(command, words[1:])
            _validate_step(command, step, is_last=index == len(values))
        command_keyword = "reducer" if command in REDUCERS else "command"
        steps.append({**step.options, command_keyword: command, "expression": step.expression})
    return steps


def has_table_output(keywords: Keywords, parse_words: Callable[[Sequence[str]], list[str]]) -> bool:
    """Return whether the last step of `then` is stats. The arguments are those of `parse_then`."""
    steps = parse_then(keywords, parse_words)
    return bool(steps) and get_command(steps[-1]) == "stats"


def get_command(keywords: Keywords) -> str:
    """Return the name of the command that `keywords` are for."""
    command: str = keywords.get("command") or keywords["reducer"]
    return command


def _split_words(text: object) -> list[str]:
    """Return the words of a step's `text`, with quotes as in a shell."""
    if not isinstance(text, str):
        raise UsageError(t"{Option('then')} takes text such as 'max -k 2', or a Step, not {type(text).__name__}")
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"{str(error).lower()}; quote as in a shell") from None
    if not words:
        raise UsageError("it is empty; expected a command and its options, such as 'max --radius 2'")
    return words


def _suggest_name(name: str, known_names: Sequence[str]) -> str:
    """Return a clause that suggests the nearest of `known_names` for `name`, or "" if none is near."""
    similar_name = find_similar_name(name, known_names)
    return f"; did you mean {similar_name}?" if similar_name else ""


def _parse_command(name: object) -> str:
    """Return the command that `name` is, or is an alias of."""
    names = [*_REDUCER_NAMES, *_KEYWORDS_BY_COMMAND]
    if not isinstance(name, str) or name not in names:
        expected = f"a reducer such as max, or {', '.join(_KEYWORDS_BY_COMMAND)}"
        raise UsageError(f"{name!r} is not a command of a step; expected {expected}{_suggest_name(str(name), names)}")
    return _REDUCER_NAMES.get(name, name)


def is_leading_expression(word: str) -> bool:
    """Return whether the first argument of `calc` is its expression. One such as -x starts as an option does."""
    short_flags = [spec.short_flag for spec in OPTIONS.values() if spec.short_flag]
    return not word.startswith("--") and word not in (*short_flags, "-h")


def _parse_step_words(command: str, words: list[str]) -> Step:
    """Return the step that has the command-line arguments `words`. It may have options that `command` does not take."""
    import click

    arguments = [words.pop(0)] if command == "calc" and words and is_leading_expression(words[0]) else []
    options = [
        click.Option(
            [*filter(None, [spec.short_flag]), Option(spec.keyword).format_long_flag(), spec.keyword],
            is_flag=spec.is_switch,
            multiple=spec.is_repeatable,
        )
        for spec in OPTIONS.values()
    ]
    parser_command = click.Command(command, params=list(options), add_help_option=False)
    try:
        values, remaining_words, given_options = parser_command.make_parser(click.Context(parser_command)).parse_args(
            words
        )
    except click.UsageError as error:
        raise UsageError(error.format_message()) from None
    for option, count in Counter(given_options).items():
        if count > 1 and not option.multiple:
            raise UsageError(f"{option.opts[-1]} is given {count} times; give it once")
    arguments += remaining_words
    if command == "calc" and len(arguments) > 1:
        raise UsageError(f"found {len(arguments)} arguments; quote the expression, as in 'calc \"x > 0\"'")
    if command != "calc" and arguments:
        raise UsageError(f"found the argument {arguments[0]!r}; a step reads the result of the step before it")
    step_options = {keyword: tuple(value) if isinstance(value, list) else value for keyword, value in values.items()}
    return Step(command, next(iter(arguments), None), **step_options)


def _validate_step(command: str, step: Step, is_last: bool) -> None:
    """Raise UsageError unless `step`, whose command is `command`, has only what that takes as a step."""
    if command == "stats" and not is_last:
        raise UsageError("it gives a table, so it must be the last step")
    if command != "calc" and step.expression is not None:
        raise UsageError(f"only calc takes an expression; give the options of {command} as keywords")
    accepted_keywords = _KEYWORDS_BY_COMMAND.get(command, _REDUCER_KEYWORDS)
    all_step_keywords = set(_REDUCER_KEYWORDS).union(*_KEYWORDS_BY_COMMAND.values())
    for keyword in step.options:
        if keyword in accepted_keywords:
            continue
        if keyword not in OPTIONS:
            raise UsageError(f"no such option: {keyword}{_suggest_name(keyword, accepted_keywords)}")
        if keyword in _JOB_INPUT_KEYWORDS:
            raise UsageError(t"{Option(keyword)} applies to the chain's input; give it outside {Option('then')}")
        if keyword in all_step_keywords or keyword in _SINGLE_STEP_KEYWORDS:
            raise UsageError(t"{Option(keyword)} is not an option of this step")
        raise UsageError(t"{Option(keyword)} applies to the whole chain; give it outside {Option('then')}")
