"""The click options that are built from the table of options, and the command class that formats their help."""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import click

from poolcli.errors import Option, UsageError
from poolcli.options.table import MESSAGES_SECTION, OPTIONS, RESOURCES_SECTION, SECTIONS, STORAGE_SECTION

# Shared instances, since click searches for translations in each constructor call.
_FILE_TYPE = click.Path()
INPUT_PATH_TYPE = click.Path(readable=False)
# In a command with more parameters, --help lists only the flags of these sections, so that it fits on a screen.
_MAX_PARAMETERS_FOR_FULL_HELP = 12
_COLLAPSED_SECTIONS = (STORAGE_SECTION, RESOURCES_SECTION, MESSAGES_SECTION)
_MIN_UNITLESS_MEMORY_BYTES = 10**8  # no job runs in fewer, so a smaller number is meant in another unit
_MAX_PLAUSIBLE_GIGABYTES = 128
_SECTION_BY_KEYWORD = {spec.keyword: section for section, specs in SECTIONS.items() for spec in specs}


class SectionedOption(click.Option):
    """A click option that the help lists under the title `section`."""

    def __init__(self, section: str, declarations: Sequence[str], **attributes: Any) -> None:
        super().__init__(declarations, **attributes)
        self.section = section


def complete_choice(choices: Sequence[str], _context: click.Context, _parameter: Any, prefix: str) -> list[str]:
    """Return the `choices` that start with `prefix`, for shell completion."""
    return [choice for choice in choices if choice.startswith(prefix)]


def _validate_memory_unit(context: click.Context, _parameter: click.Parameter, text: str | None) -> str | None:
    """Return the `text` of --memory. Raise UsageError if it is a bare number that is too small to be in bytes."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*", text or "")
    if match and 0 < float(match[1]) < _MIN_UNITLESS_MEMORY_BYTES and not context.resilient_parsing:
        suggestion = match[1] + ("G" if float(match[1]) <= _MAX_PLAUSIBLE_GIGABYTES else "M")
        raise UsageError(
            t"{Option('memory', match[1])} needs a unit, since a bare number is in bytes; "
            t"add K, M or G, as in {Option('memory', suggestion)}"
        )
    return text


@cache
def make_option(keyword: str, help_text: str = "", section: str = "", is_hidden: bool = False) -> SectionedOption:
    """Return the click option for `keyword`. `help_text` and `section` override those in the table of options.

    The value remains text, because the parsers are shared with the Python API.
    """
    spec = OPTIONS[keyword]
    attributes: dict[str, Any] = {"is_flag": True} if spec.is_switch else {"metavar": spec.metavar}
    if spec.choices:
        attributes["shell_complete"] = partial(complete_choice, spec.choices)
    elif spec.metavar in ("FILE", "OUTPUT"):
        attributes["type"] = _FILE_TYPE
    if keyword == "memory":
        attributes["callback"] = _validate_memory_unit
    declarations = [Option(keyword).format_long_flag(), keyword]
    if spec.short_flag:
        declarations.insert(0, spec.short_flag)
    return SectionedOption(
        section or _SECTION_BY_KEYWORD[keyword],
        declarations,
        help=help_text or spec.help,
        multiple=spec.is_repeatable,
        hidden=is_hidden,
        **attributes,
    )


def make_options(*keywords: str) -> list[SectionedOption]:
    """Return the click option for each of `keywords`, as the table of options declares it."""
    return [make_option(keyword) for keyword in keywords]


def write_examples(formatter: click.HelpFormatter, examples: Sequence[str]) -> None:
    """Write the last section of the help. Each of `examples` is the arguments of one command line."""
    with formatter.section("Examples"):
        formatter.write("".join(f"  poolcli {example}\n" for example in examples))


def _move_dtype_into_step(keywords: dict[str, Any], given_names: Sequence[str | None]) -> None:
    """Make a --dtype that follows a --then an option of that step, so that after the last it is the output's type.

    `given_names` has the keyword of each option on the command line, in order. `keywords` is modified in place.
    """
    if "dtype" not in given_names or not keywords.get("then"):
        return
    if preceding_count := given_names[: given_names.index("dtype")].count("then"):
        steps = list(keywords["then"])
        steps[preceding_count - 1] += f" --dtype {shlex.quote(keywords['dtype'])}"
        keywords.update(then=tuple(steps), dtype=None)


class Subcommand(click.Command):
    """A command whose help lists its options in sections and ends with examples."""

    def __init__(
        self,
        name: str,
        callback: Callable[..., int],
        parameters: Sequence[click.Parameter],
        description: str,
        examples: Sequence[str],
    ) -> None:
        super().__init__(name, callback=callback, params=list(parameters), help=description)
        self._examples = examples
        self._is_help_collapsed = len(parameters) > _MAX_PARAMETERS_FOR_FULL_HELP
        if self._is_help_collapsed:
            help_all_option = SectionedOption(
                MESSAGES_SECTION,
                ["--help-all"],
                help="Explain every option.",
                is_flag=True,
                is_eager=True,
                expose_value=False,
                callback=self._show_full_help,
            )
            self.params.append(help_all_option)

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """Reject a repeated option, of which click would silently keep the last value. Assign --dtype to its step."""
        _, _, given_parameters = self.make_parser(context).parse_args(list(args))
        for parameter, count in Counter(given_parameters).items():
            if count > 1 and not parameter.multiple and not context.resilient_parsing:
                raise click.UsageError(f"{parameter.opts[-1]} is given {count} times; give it once.", context)
        remaining_args = super().parse_args(context, args)
        _move_dtype_into_step(context.params, [parameter.name for parameter in given_parameters])
        return remaining_args

    def _show_full_help(self, context: click.Context, _option: click.Parameter, is_given: bool) -> None:
        if is_given and not context.resilient_parsing:
            self._is_help_collapsed = False
            click.echo(context.get_help())
            context.exit()

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the options by section. A collapsed section is reduced to a list of its flags."""
        records_by_section: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(context):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(context)):
                section = parameter.section if isinstance(parameter, SectionedOption) else MESSAGES_SECTION
                records_by_section.setdefault(section, []).append(record)
        collapsed_rows = []
        for section, records in records_by_section.items():
            if self._is_help_collapsed and section in _COLLAPSED_SECTIONS:
                long_flags = [usage.split(", ")[-1].split()[0] for usage, _ in records]
                collapsed_rows.append((section, " ".join(long_flags)))
            else:
                with formatter.section(section):
                    formatter.write_dl(records, col_max=24)
        if collapsed_rows:
            with formatter.section("More (--help-all explains these)"):
                formatter.write_dl(collapsed_rows)

    def format_epilog(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the examples."""
        write_examples(formatter, self._examples)
