"""Why a record can be malformed, and the limits that it must keep."""

from enum import IntEnum

MAX_RECORD_BYTES = 512 * 1024
MAX_DEPTH = 64  # of nested objects and arrays
MAX_NAME_BYTES = 1024  # of a field's dotted name
MAX_FEATURES = 4096  # of one event
MAX_NUMBER = 1e15  # in absolute value, of a feature that is read as a number
MAX_ITEMS = 1000  # of one slate
MAX_SLATE_BYTES = 16 * 2**20  # of the records of all its items


class ParseError(IntEnum):
    """The reason that a record is malformed, or NONE.

    Checkpoints count by these numbers, so a new reason goes at the end.
    """

    NONE = 0
    EMPTY = 1
    TOO_LARGE = 2
    TOO_DEEP = 3
    NOT_JSON = 4
    NOT_UTF8 = 5
    UNDECODABLE = 6
    BAD_ID = 7
    MISSING_TIME = 8
    BAD_TIME = 9
    MISSING_FEATURES = 10
    BAD_FEATURE = 11
    BAD_NUMBER = 12
    TOO_MANY_FEATURES = 13
    MISSING_ITEMS = 14
    TOO_MANY_ITEMS = 15
    UNEQUAL_ARRAYS = 16

    @property
    def cause(self) -> str:
        """The reason in words, for a message."""
        return _CAUSES[self]


_CAUSES = {
    ParseError.EMPTY: "the record is empty or a tombstone",
    ParseError.TOO_LARGE: (
        f"the record is over {MAX_RECORD_BYTES // 1024} KiB, "
        f"or a field's name over {MAX_NAME_BYTES} bytes"
    ),
    ParseError.TOO_DEEP: f"values are nested more than {MAX_DEPTH} deep",
    ParseError.NOT_JSON: "the record is not one JSON object",
    ParseError.NOT_UTF8: "the text is not UTF-8",
    ParseError.UNDECODABLE: "the record does not match an Avro or Protobuf schema of the registry",
    ParseError.BAD_ID: "the id is missing, empty, or neither text nor a number",
    ParseError.MISSING_TIME: "the time is missing",
    ParseError.BAD_TIME: (
        "the time is not ISO 8601, nor an epoch time from 1973 to 2286, whose size tells its unit, "
        "nor what time_format says"
    ),
    ParseError.MISSING_FEATURES: "the object that holds the features is missing, or is no object",
    ParseError.BAD_FEATURE: "a feature's value does not fit its kind",
    ParseError.BAD_NUMBER: f"a number is beyond {MAX_NUMBER:g}",
    ParseError.TOO_MANY_FEATURES: f"the event has more than {MAX_FEATURES} features",
    ParseError.MISSING_ITEMS: "the array that `each` names is missing",
    ParseError.TOO_MANY_ITEMS: (
        f"the slate has more than {MAX_ITEMS} items, "
        f"or over {MAX_SLATE_BYTES >> 20} MiB with its context counted for each"
    ),
    ParseError.UNEQUAL_ARRAYS: "the two arrays of a dot product differ in length",
}
