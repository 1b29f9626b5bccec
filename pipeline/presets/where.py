"""The --where filter: a SQL condition on an episode's columns, evaluated by polars."""

import re
import signal
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from roboshard.config.settings import refuse_unknown
from roboshard.errors import ConfigError
from roboshard.pipeline.presets.transforms import Columns, Transform

if TYPE_CHECKING:
    import polars

MAX_LENGTH = 4096
MAX_DEPTH = 32  # of parentheses
MAX_TERMS = 5000  # once BETWEEN, CASE and the like are written out
MAX_CHAIN = 250  # operations, each on the result of the one before
_ALWAYS_QUICK = 100  # characters
# Parsing what is within the limits takes well under a second. Past them it can take years, and cannot be interrupted.
_TRIAL = "import polars, signal, sys; signal.setitimer(signal.ITIMER_PROF, 2); polars.sql_expr(sys.stdin.read())"
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|[A-Za-z_]\w*(?:\.\w+)+""")


def _as_sql(condition: str) -> str:
    # SQL would take next.reward for a table and its column.
    quoted = _TOKEN.sub(lambda token: token[0] if token[0][0] in "'\"" else f'"{token[0]}"', condition)
    # The parentheses make words after a complete condition an error, where polars would take them for an alias.
    return f"({quoted}\n)"


def _parses_in_time(condition: str) -> bool:
    trial = subprocess.run([sys.executable, "-P", "-c", _TRIAL], input=_as_sql(condition).encode(), capture_output=True)
    return trial.returncode != -signal.SIGPROF


def _is_small(condition: str) -> bool:
    if len(condition) > _ALWAYS_QUICK and not _parses_in_time(condition):
        return False
    terms = [(_compile(condition), 1)]
    for term, chain in terms:  # it grows meanwhile
        terms += [(operand, chain + 1) for operand in term.meta.pop()]
        if len(terms) > MAX_TERMS or chain > MAX_CHAIN:
            return False
    return True


@lru_cache(maxsize=4)
def _compile(condition: str) -> "polars.Expr":
    import polars  # slow to import, and most builds have no filter

    try:
        return polars.sql_expr(_as_sql(condition))
    except polars.exceptions.PolarsError as error:
        raise ConfigError(f"--where {condition!r} is not a SQL condition: {error}") from None


@dataclass(frozen=True)
class Where(Transform):
    name = "where"
    condition: str

    def check(self, known: Collection[str]) -> None:
        depth = deepest = 0
        for character in self.condition:
            depth += (character == "(") - (character == ")")
            deepest = max(deepest, depth)
        if len(self.condition) > MAX_LENGTH or deepest > MAX_DEPTH:
            raise ConfigError(f"--where is limited to {MAX_LENGTH} characters and {MAX_DEPTH} levels of parentheses.")
        if not _is_small(self.condition):
            limits = f"{MAX_CHAIN} operations in a row, and {MAX_TERMS:,} terms once BETWEEN and CASE are written out"
            raise ConfigError(f"--where is limited to {limits}. For a list of values, write `x IN (1, 2, 3)`.")
        try:
            refuse_unknown("column", self.needs, known)
        except ConfigError as error:
            raise ConfigError(f"--where: {error} Text goes in 'single quotes'.") from None

    @property
    def needs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(_compile(self.condition).meta.root_names()))

    def __call__(self, columns: Columns) -> Columns | None:
        import polars

        table = {}
        for name in self.needs:
            values = columns[name]
            for index in re.findall(rf'(?<![\w.]){re.escape(name)}"?\s*\[\s*(\d+)\s*\]', self.condition):
                if values.ndim == 2 and not 1 <= int(index) <= values.shape[1]:  # SQL would call it unknown, and go on
                    raise ConfigError(f"--where: {name} has dimensions 1 to {values.shape[1]}, and no {index}.")
            if values.dtype == object:
                table[name] = polars.Series(values.tolist(), dtype=polars.String)
            else:
                table[name] = polars.Series(values[:, 0] if values.shape[1] == 1 else values.tolist())
        try:
            holds = polars.DataFrame(table).select(_compile(self.condition)).to_series()
        except polars.exceptions.PolarsError as error:
            raise ConfigError(f"--where {self.condition!r} cannot be evaluated: {str(error).splitlines()[0]}") from None
        if holds.dtype != polars.Boolean:
            raise ConfigError(f"--where {self.condition!r} gives {holds.dtype}, where true or false is needed.")
        return columns if holds.any() else None
