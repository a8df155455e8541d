"""Decides by the whole column how its text is read.

`1.10` is a price among `2.50`, and a version among `1.9`. So a first pass notes which forms each
column holds, and its cells are then read as those forms say.
"""

from collections.abc import Collection, Mapping
from decimal import Decimal
from enum import IntFlag, auto
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Bools, Bytes
from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.scanner import MINUS, POINT, ZERO, is_digit, number_end, peek
from stream_ftrl.kernels import byte, inline, kernel
from stream_ftrl.tables import columns, printed
from stream_ftrl.tables.columns import (
    MISSING,
    Array,
    Batch,
    Column,
    Kind,
    matches,
    only,
    without_words,
)
from stream_ftrl.tables.table import Table


class Form(IntFlag):
    TEXT = auto()
    MISSING = auto()  # NA: absent among numbers, and else text
    TRUTH = auto()
    T = auto()
    F = auto()
    WHOLE = auto()
    WHOLE_FLOAT = auto()  # 7.0
    FRACTION = auto()
    END_ZERO = auto()  # 1.10
    ROUNDED = auto()  # a float too large to hold each whole number
    VERSION = auto()  # 1.2.3
    LIST = auto()
    SHORTENED = auto()  # [0 1 2 ... 7 8 9]
    OBJECT = auto()
    LOOSE = auto()  # .5 or 5., which JSON does not take
    POINT = auto()  # the decimal mark is surely a point
    COMMA = auto()
    EITHER_POINT = auto()  # 1.234
    EITHER_COMMA = auto()


FLOATS = Form.WHOLE_FLOAT | Form.FRACTION | Form.ROUNDED
NUMBERS = Form.WHOLE | FLOATS
_MARKS = Form.LOOSE | Form.POINT | Form.EITHER_POINT
_TRUTHS = "True", "TRUE", "true", "False", "FALSE", "false"
_LONGEST_WORD = len("false")
_INITIALS = tuple(b"TtFfN<#")  # of truths and of `MISSING`
_NO_NUMBER = r"(?i)\s*(|\\n|null|none|n/?a|#n/a|<na>|[-+]?(nan|inf|infinity))\s*"

# Only what a float is printed as. `007`, `+49` and `1e5` are more likely ids.
_FLOAT = r"-?((0|[1-9]\d*)\.\d*|\.\d+)([eE][-+]?\d{1,3})?|-?[1-9][eE][-+]\d{2,3}"
_ANY_NUMBER = r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,9})?\s*"
_SPACES = r" '\x{a0}\x{202f}\x{2019}"  # between thousands
_GROUPED = r"[-+]?[1-9]\d{{0,2}}([{0}]\d{{2,3}})*[{0}]\d{{3}}([{1}]\d*)?"
_WITH_POINT = _GROUPED.format("," + _SPACES, ".")
_WITH_COMMA = r"[-+]?\d*,\d+([eE][-+]?\d+)?|" + _GROUPED.format("." + _SPACES, ",")
# For each kind of feature: the forms of the cells that the kernel leaves. The first match counts.
_PATTERNS = {
    "category": {
        "|".join(MISSING): Form.MISSING,
        "|".join(_TRUTHS): Form.TRUTH,
        "t": Form.T,
        "f": Form.F,
        r"-?(0|[1-9]\d*)\.": Form.WHOLE_FLOAT | Form.LOOSE,
        r"-?\d\.\d+(e\+(1[6-9]|[23]\d)|E\+1\d)": Form.ROUNDED,  # by Python, or by a spreadsheet
        _FLOAT: Form.FRACTION | Form.LOOSE,
        printed.PLAINLY_A_LIST: Form.LIST,
        printed.OBJECT: Form.OBJECT,
        r"[-.\d].*\..*": Form.TEXT | Form.VERSION,
    },
    "number": {
        r"[-+]?[1-9]\d{0,2}\.\d{3}": Form.EITHER_POINT | Form.LOOSE,
        r"[-+]?[1-9]\d{0,2},\d{3}": Form.EITHER_COMMA,
        r"[-+]?\d*\.\d*([eE][-+]?\d+)?": Form.POINT | Form.LOOSE,
        rf"[-+]?\d+([{_SPACES}]\d+)*": Form.LOOSE,
        _WITH_POINT: Form.POINT | Form.LOOSE,
        _WITH_COMMA: Form.COMMA,
    },
    "list": {
        "|".join([*MISSING, "None", "NULL", "null", "NaN", "nan", r"\\N", ""]): Form(0),
        printed.SHORTENED: Form.SHORTENED,
        printed.LIST: Form.LIST,
    },
}


class Survey:
    """The forms in some columns. A column that is `listed` as one field cannot hold objects."""

    def __init__(
        self, table: Table, fields: Mapping[str, FeatureSettings], listed: Collection[str] = ()
    ) -> None:
        self.fields = fields
        self.needed = [
            name
            for name, field in fields.items()
            if _way(field) in ("number", "list") or not table.is_exact(name)
        ]
        """The columns that `add` must see in full."""
        self._table = table
        self._listed = listed
        self._forms = dict.fromkeys(fields, 0)
        self._places = dict.fromkeys(fields, 0)

    def complete(self) -> Self:
        """Survey the columns in a pass of their own."""
        for batch in self._table.batches(self.needed) if self.needed else ():
            self.add(batch)
        return self

    def add(self, batch: Batch) -> None:
        for name in self.needed:
            values, kind = column = batch[name]
            way = _way(self.fields[name])
            if way == "category" and pa.types.is_floating(values.type):
                self._forms[name] |= _forms_of_floats(values.to_numpy(False))
            elif way in _PATTERNS and column.is_text and (way != "category" or kind == Kind.CELLS):
                forms, places = _forms_of_text(values, way)
                self._forms[name] |= forms
                self._places[name] |= places

    def forms(self, name: str) -> Form:
        """Return a column's forms, unless they leave open what it holds."""
        forms = Form(self._forms[name])
        if forms and (cause := _ambiguity(forms)):
            raise SettingsError(f"{self._table.name}: the column {name!r} {cause}")
        # Where all have as many places, zeros at the end are padding, and no two values merge.
        return forms if self._places[name].bit_count() > 1 else forms & ~Form.END_ZERO

    def read(self, batch: Batch) -> dict[str, Column]:
        """Return the surveyed columns of a batch as live events have them."""
        return {name: self.column(name, batch[name]) for name in self.fields}

    def column(self, name: str, column: Column) -> Column:
        forms = self.forms(name) if self._forms[name] else Form(0)
        if not column.is_text:
            return column
        texts, kind = column
        way = _way(self.fields[name])
        if way == "number":
            return _numbers(texts, forms)
        if way == "dot":
            texts = only(texts, pc.invert(matches(texts, rf"{_NO_NUMBER}|\[\]|\{{\}}")))
            return _lists_or(texts, columns.quoted(texts))
        if way == "list" and (kind == Kind.CELLS or forms == Form.LIST):
            others = None if forms == Form.LIST else columns.json_of(by_cell(column))
            return _lists_or(texts, others)
        if way == "category" and kind == Kind.CELLS:
            return _categories(texts, forms, name in self._listed)
        return column


def has_fractions(table: Table, name: str, is_amount: bool) -> bool:
    """Return whether a column holds only numbers, not all whole, and no codes or versions.

    No program prints both 1.10 and 1.2 for numbers. People may type them for an amount.
    """
    survey = Survey(table, {name: FeatureSettings(kind="number")}).complete()
    try:
        is_text = Form.END_ZERO in survey.forms(name) and not is_amount
    except SettingsError:  # what could be either of two numbers stays text
        return False
    found = False
    for batch in table.batches([name]):
        cells = batch[name]
        is_text |= cells.is_text and matches(cells.values, r"0\d+").true_count > 0
        numbers = floats_of(Column(columns.json_of(survey.column(name, cells)).drop_null()))
        is_text |= bool(np.isnan(numbers).any())
        found |= bool((numbers > np.floor(numbers)).any())
    return found and not is_text


def by_cell(column: Column) -> Column:
    """Read each cell by itself, which suits ids."""
    if column.kind != Kind.CELLS:
        return column
    forms, _ = _forms_of_text(column.values, "category")
    return _mixed(column.values, forms, with_floats=True)


def floats_of(column: Column) -> NDArray[np.float64]:
    """Return a column that was read as numbers, with NaN for all that is absent or no number."""
    texts = columns.text_of(column)
    return np.asarray(only(texts, matches(texts, _ANY_NUMBER)).cast(pa.float64()))


def _way(field: FeatureSettings) -> str:
    if field.separator:
        return "text"
    return field.kind if field.kind in ("number", "list", "dot") else "category"


def _forms_of_floats(numbers: Array) -> Form:
    numbers = numbers[np.isfinite(numbers)]
    if (numbers != np.floor(numbers)).any():
        return Form.FRACTION
    is_rounded = np.abs(numbers).max(initial=0) > 2 ** (np.finfo(numbers.dtype).nmant + 1)
    return Form.ROUNDED if is_rounded else Form(0)


def _forms_of_text(texts: Array, way: str) -> tuple[Form, int]:
    """Return the cells' forms, and a bit for each number of decimal places among them."""
    forms = 0
    places = 0
    if way != "list":
        texts = texts.drop_null()
        left = np.zeros(len(texts), np.bool_)
        forms, places = _common_forms(columns.blobs_of(texts), way == "number", left)
        if not left.any():
            return Form(forms), places
        texts = texts.filter(pa.array(left))
    texts = texts.unique().drop_null()
    for pattern, form in (_PATTERNS[way] | {".*": Form.TEXT}).items():
        if len(texts) and (found := matches(texts, pattern)).true_count:
            forms |= form
            texts = texts.filter(pc.invert(found))
    return Form(forms), places


@kernel
def _common_forms(cells: Blobs, leave_text: bool, left: Bools) -> tuple[int, int]:
    """Tell plain numbers and plain text, and mark the other cells as `left` to the patterns."""
    data = cells.data
    forms = 0
    places = 0
    for row in range(len(left)):
        start = cells.starts[row]
        end = cells.ends[row]
        digits = start + (peek(data, start, end) == MINUS)
        point = digits
        while is_digit(peek(data, point, end)):
            point += 1
        if digits < point == end and (point == digits + 1 or byte(data, digits) != ZERO):
            forms |= Form.WHOLE.value
        elif peek(data, point, end) == POINT:
            form = _decimal_form(data, digits, point, end)
            places |= 1 << min(end - point - 1, 62)
            forms |= form
            left[row] = not form
        elif leave_text or _may_have_a_form(data, digits, point, end):
            left[row] = True
        else:
            forms |= Form.TEXT.value
    return forms, places


@inline
def _decimal_form(data: Bytes, start: int, point: int, end: int) -> int:
    """Return the form of a decimal as JSON has it, without an exponent, or else 0."""
    fraction = 0
    for at in range(point + 1, end):
        if not is_digit(byte(data, at)):
            return 0
        fraction |= byte(data, at) - ZERO
    if number_end(data, start, end) != end:
        return 0
    may_be_thousands = end - point == 4 and point - start <= 3 and byte(data, start) != ZERO
    mark = Form.EITHER_POINT.value if may_be_thousands else Form.POINT.value
    if not fraction:
        return mark | Form.WHOLE_FLOAT.value
    return mark | Form.FRACTION.value | Form.END_ZERO.value * (byte(data, end - 1) == ZERO)


@inline
def _may_have_a_form(data: Bytes, start: int, after_digits: int, end: int) -> bool:
    """Return whether a cell starts as a list, an object, `1e-05`, `true` or `NA` does."""
    if after_digits == start + 1:
        return peek(data, start + 2, end) in (ord("-"), ord("+"))
    initial = peek(data, start, end)
    return initial in (ord("["), ord("{")) or (
        end - start <= _LONGEST_WORD and initial in _INITIALS
    )


def _ambiguity(forms: Form) -> str | None:
    if Form.ROUNDED in forms and not forms & (Form.FRACTION | Form.TEXT):
        return (
            "has whole numbers as floats that are too large to keep every digit, so ids may have "
            "merged. Give it as text or as integers (Int64 in pandas), or make it a `number`."
        )
    if Form.SHORTENED in forms:
        return "has lists that NumPy cut short with `...`. Write them as JSON, or use Parquet."
    point = Form.POINT in forms
    comma = Form.COMMA in forms
    if (Form.EITHER_COMMA in forms and point == comma) or (
        Form.EITHER_POINT in forms and point and comma
    ):
        return (
            "has numbers such as 1,234 or 1.234, and its others do not show whether that is a "
            "decimal mark or a thousands mark. Write it with decimal points and no thousands marks."
        )
    return None


def _categories(texts: Array, forms: Form, is_listed: bool) -> Column:
    others = forms & ~(Form.MISSING | _MARKS)
    are_truths = Form.T in others and others in Form.T | Form.F | Form.TRUTH
    are_printed = others in (Form.LIST if is_listed else Form.LIST | Form.OBJECT)
    if not others or not (are_truths or are_printed or others in NUMBERS | Form.TRUTH):
        # Whole floats beside words are what `fillna("other")` leaves of integers.
        return _mixed(texts, forms, with_floats=not forms & (Form.FRACTION | Form.VERSION))
    if Form.MISSING in forms:
        texts = without_words(texts, MISSING)
    if are_truths:
        return Column(pc.starts_with(texts, "t", ignore_case=True))
    if are_printed:
        objects = printed.objects(only(texts, pc.starts_with(texts, "{")))
        lists = printed.lists(only(texts, pc.starts_with(texts, "[")))
        return Column(pc.coalesce(lists, objects, columns.quoted(texts)), Kind.JSON)
    if Form.TRUTH in forms:
        texts = pc.ascii_lower(texts)
    return Column(_as_json_has_them(texts) if Form.LOOSE in forms else texts, Kind.JSON)


def _mixed(texts: Array, forms: Form, with_floats: bool) -> Column:
    if Form.TRUTH in forms:
        texts = pc.if_else(matches(texts, "|".join(_TRUTHS)), pc.ascii_lower(texts), texts)
    return _numbers_where(_FLOAT, texts) if with_floats and forms & FLOATS else Column(texts)


def _numbers(texts: Array, forms: Form) -> Column:
    """Text that is no number goes on, for the hasher to refuse by the field's name."""
    if forms in NUMBERS | Form.END_ZERO | Form.POINT | Form.EITHER_POINT:
        return Column(texts, Kind.JSON)
    texts = only(texts, pc.invert(matches(texts, _NO_NUMBER)))
    if Form.COMMA in forms:
        plain = pc.replace_substring(_without(texts, f"[.{_SPACES}]"), ",", ".")
        texts = pc.if_else(matches(texts, _WITH_COMMA), plain, texts)
    ungrouped = _without(only(texts, matches(texts, _WITH_POINT)), f"[,{_SPACES}]")
    return _numbers_where(_ANY_NUMBER, pc.coalesce(ungrouped, texts))


def _without(texts: Array, pattern: str) -> Array:
    return pc.replace_substring_regex(texts, pattern, "")


def _numbers_where(pattern: str, texts: Array) -> Column:
    numbers = _as_json_has_them(only(texts, matches(texts, pattern)))
    return Column(pc.coalesce(numbers, columns.quoted(texts)), Kind.JSON)


def _as_json_has_them(numbers: Array) -> Array:
    """Mend `+2`, `007`, `.5` and `5.`. No float is made, so long ids stay whole."""
    loose = only(numbers, matches(numbers, r"[\s+].*|-?(\.|0\d).*|.*\.(\D.*)?|.*\s"))
    return pc.coalesce(columns.each_distinct(loose, lambda text: str(Decimal(text))), numbers)


def _lists_or(texts: Array, others: Array | None) -> Column:
    lists = printed.lists(only(texts, matches(texts, printed.LIST)))
    return Column(lists if others is None else pc.coalesce(lists, others), Kind.JSON)
