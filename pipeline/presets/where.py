"""The --where filter, which keeps the episodes in which a SQL condition holds. Polars evaluates the condition.

A condition can be written so that parsing or evaluating it takes very long, so its size is checked before any
episode is read.
"""

import re
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from roboshard.config.settings import refuse_unknown
from roboshard.errors import ConfigError
from roboshard.pipeline.presets.transforms import Columns, Transform

if TYPE_CHECKING:
    import polars

MAX_LENGTH = 4096  # characters
MAX_DEPTH = 32  # levels of parentheses
MAX_TERMS = 5000  # once BETWEEN, CASE and the like are written out
MAX_CHAIN = 250  # operations in a row, each on the result of the one before

_ALWAYS_QUICK_LENGTH = 100  # a condition of up to this many characters needs no trial parse
# A condition within the limits parses in well under a second. One past them can take years, and polars cannot be
# interrupted. So this program tries the parse in another process, which SIGPROF ends after 2 seconds of CPU time.
_TRIAL_PARSE = "import polars, signal, sys; signal.setitimer(signal.ITIMER_PROF, 2); polars.sql_expr(sys.stdin.read())"
_QUOTED_OR_DOTTED_NAME = re.compile(r"""'[^']*'|"[^"]*"|[A-Za-z_]\w*(?:\.\w+)+""")


@dataclass(frozen=True)
class Where(Transform):
    """Keeps an episode if a SQL condition on its columns holds at any of its steps."""

    name = "where"
    condition: str

    def check(self, known_columns: Collection[str]) -> None:
        """Raise ConfigError if the condition is too large, is not valid SQL, or names an unknown column."""
        if len(self.condition) > MAX_LENGTH or _parenthesis_depth(self.condition) > MAX_DEPTH:
            raise ConfigError(f"--where is limited to {MAX_LENGTH} characters and {MAX_DEPTH} levels of parentheses.")
        if not _is_expression_small(self.condition):
            limits = f"{MAX_CHAIN} operations in a row, and {MAX_TERMS:,} terms once BETWEEN and CASE are written out"
            raise ConfigError(f"--where is limited to {limits}. For a list of values, write `x IN (1, 2, 3)`.")
        try:
            refuse_unknown("column", self.inputs, known_columns)
        except ConfigError as error:
            raise ConfigError(f"--where: {error} Text goes in 'single quotes'.") from None

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(_compile(self.condition).meta.root_names()))

    def __call__(self, columns: Columns) -> Columns | None:
        import polars

        table = {}
        for name in self.inputs:
            values = columns[name]
            if values.ndim == 2:
                self._check_subscripts(name, width=values.shape[1])
            if values.dtype == object:
                table[name] = polars.Series(values.tolist(), dtype=polars.String)
            elif values.shape[1] == 1:
                table[name] = polars.Series(values[:, 0])
            else:
                table[name] = polars.Series(values.tolist())
        try:
            holds = polars.DataFrame(table).select(_compile(self.condition)).to_series()
        except polars.exceptions.PolarsError as error:
            raise ConfigError(f"--where {self.condition!r} cannot be evaluated: {str(error).splitlines()[0]}") from None
        if holds.dtype != polars.Boolean:
            raise ConfigError(f"--where {self.condition!r} gives {holds.dtype}, where true or false is needed.")
        return columns if holds.any() else None

    def _check_subscripts(self, name: str, width: int) -> None:
        """Refuse a `name[i]` outside 1 to `width`, which SQL would silently evaluate as NULL."""
        subscript = rf'(?<![\w.]){re.escape(name)}"?\s*\[\s*(\d+)\s*\]'
        for index in re.findall(subscript, self.condition):
            if not 1 <= int(index) <= width:
                raise ConfigError(f"--where: {name} has dimensions 1 to {width}, and no {index}.")


def _as_sql(condition: str) -> str:
    """Quote column names such as next.reward, which SQL would take for a table and its column."""

    def quote(match: re.Match[str]) -> str:
        token = match[0]
        return token if token.startswith(("'", '"')) else f'"{token}"'

    quoted = _QUOTED_OR_DOTTED_NAME.sub(quote, condition)
    # The parentheses make words after a complete condition an error, where polars would take them for an alias.
    return f"({quoted}\n)"


@lru_cache(maxsize=4)
def _compile(condition: str) -> "polars.Expr":
    import polars  # slow to import, and most builds have no filter

    try:
        return polars.sql_expr(_as_sql(condition))
    except polars.exceptions.PolarsError as error:
        raise ConfigError(f"--where {condition!r} is not a SQL condition: {error}") from None


def _parenthesis_depth(condition: str) -> int:
    depth = 0
    deepest = 0
    for character in condition:
        if character == "(":
            depth += 1
            deepest = max(deepest, depth)
        elif character == ")":
            depth -= 1
    return deepest


def _parses_in_time(condition: str) -> bool:
    command = [sys.executable, "-P", "-c", _TRIAL_PARSE]
    trial = subprocess.run(command, input=_as_sql(condition).encode(), capture_output=True)
    return trial.returncode != -signal.SIGPROF


def _is_expression_small(condition: str) -> bool:
    """Return whether the parsed expression tree is within MAX_TERMS nodes and MAX_CHAIN levels."""
    if len(condition) > _ALWAYS_QUICK_LENGTH and not _parses_in_time(condition):
        return False
    term_count = 1
    unvisited = deque([(_compile(condition), 1)])
    while unvisited:
        term, level = unvisited.popleft()
        operands = term.meta.pop()
        term_count += len(operands)
        if term_count > MAX_TERMS or level > MAX_CHAIN:
            return False
        unvisited.extend((operand, level + 1) for operand in operands)
    return True
