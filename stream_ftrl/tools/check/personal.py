"""Tells by their values which fields identify a person, or hold secrets."""

import ipaddress
import re
import unicodedata
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from urllib.parse import unquote

from stream_ftrl.tools.check.fields import Field, Fields
from stream_ftrl.tools.check.vocabulary import Word, ends_with, means, mentions, words

# Given and family names that are common somewhere, and are seldom a place or a plain word.
COMMON_NAMES = frozenset(Path(__file__).with_name("names.txt").read_text("ascii").split())


class Personal(Enum):
    MAIL = "mail addresses"
    NAME = "people's names"
    PHONE = "phone numbers"
    IP = "IP addresses"
    SECRET = "secrets"


_MAIL = re.compile(
    r"[\w.+-]@(?:[\w-]{1,63}\.)+(?!(?:png|jpe?g|gif|webp|svg|avif)\b)[^\W\d]{2,}\b", re.IGNORECASE
)
_PHONE = re.compile(
    r"(tel:)?(\+(?!\d+\.\d+$)[1-9][\d ().-]+"  # international, and no signed decimal
    r"|(1[ .-])?(\(\d{2,5}\) ?\d{3,5}|\d{3}[ .-]\d{3})[ .-]?\d{4}"
    r"|\(?0\d{1,4}\)?([ ./-]{1,3}\d{2,8}){1,4})"
)
_DATE = re.compile(r"\d\d[ ./-]\d\d[ ./-](19|20)\d\d\b")
_SECRET = re.compile(
    r"\beyJ[\w-]+\.[\w-]+\.|^(Bearer|Basic) (?![a-z]+$)[\w+/=.~-]{12,}$|PRIVATE KEY-"
    r"|^\$?(2[aby]|argon2\w*|pbkdf2\S*|scrypt)\$|^\d{3}-\d\d-\d{4}$"
    r"|\b([sr]k[-_](live|test|proj)[-_]|sk-(?=\w{20})|gh[pousr]_|xox[abp]-|AKIA|AIza)[\w-]{12}"
    rf"|://[^/\s:]+:[^/\s]+@|(?i:({Word.SECRET.value}|api_key|session_?id)=[^&]{{6}})"
)
_WORDS = re.compile(r"(?=.*[^!-~]|[A-Z][a-z]+$)[\w.'-]+( [\w.'-]+){0,3}")
_JUDGED = 300  # distinct values of a field
_LONGEST = 2000
_CROWD = 10  # fewer names than this are a category, such as of stars


def personal_fields(fields: Fields) -> dict[str, Personal]:
    """Return what each personal field holds, by its path."""
    found = {path: what for path, field in fields.items() if (what := _judge(field))}
    people = [field for path, field in fields.items() if path in found or is_user_id(field)]
    for path, field in fields.items():
        is_words = field.types == {str} and all(map(_WORDS.fullmatch, field.texts[:_JUDGED]))
        if is_words and not _is_thing(field) and any(_stands_for(field, key) for key in people[:5]):
            found.setdefault(path, Personal.NAME)  # such as in a script that the list lacks
    return found


def is_user_id(field: Field) -> bool:
    """Return whether a field has many values, and is named as the id of a user or a device."""
    owner = re.sub(rf" ?\b(pseudo )?({Word.ID.value})$", "", field.name) or field.name
    return field.is_scalar and ends_with(owner, Word.USER) and len(field.texts) > 20


def is_keyed_by_person(path: str) -> bool:
    """Return whether a path itself holds an address or a secret, as that of a map's member may."""
    numbers = re.findall(r"\d+(?:\.\d+){3}|\+\d{8,}", path)
    has_pattern = _MAIL.search(path) or _SECRET.search(path)
    return bool(has_pattern) or any(_is_ip(n) or _is_phone(n) for n in numbers)


def _judge(field: Field) -> Personal | None:
    """Judge a field by its values. Its name settles what could be either of two things."""
    if field.types <= {bool, float} or not field.texts:
        return None
    texts = [text[:_LONGEST].strip() for text in field.texts[:: len(field.texts) // _JUDGED + 1]]

    def share(test: Callable[[str], object]) -> float:
        return sum(bool(test(text)) for text in texts) / len(texts)

    def has(pattern: str, test: Callable[[str], object]) -> float:
        return share(lambda text: any(map(test, re.findall(pattern, unquote(text)))))

    # Bare digits could as well be an id, unless the name or a leading zero says otherwise.
    bare = r"(\d[ .-]?){7,15}" if ends_with(field.name, Word.PHONE) else r"0[1-9]\d{8,10}"
    if share(re.compile(bare).fullmatch) > 0.8 and not ends_with(field.name, Word.ID, Word.CODE):
        return Personal.PHONE
    if field.types == {int}:
        is_packed = mentions(field.name, Word.IP) and share(lambda text: len(text) > 7) > 0.8
        return Personal.IP if is_packed else None
    if share(_SECRET.search) > 0.02:
        return Personal.SECRET
    suspects = (text[:_LONGEST] for text in field.texts if "@" in text or "%40" in text)
    if any(_MAIL.search(unquote(text)) for text in suspects):
        return Personal.MAIL
    if has(r"^[^=]+$|(?<==)[\d.]{7,}", _is_ip) > 0.3 and not mentions(field.name, Word.VERSION):
        return Personal.IP
    if share(_is_phone) > 0.3 or has(r"(?<=[:=])\+\d{8,15}", _is_phone) > 0.3:
        return Personal.PHONE
    if ends_with(field.name, Word.SECRET) and share(re.compile(r"(?=.*\d).{6}|.{16}").match) > 0.3:
        return Personal.SECRET
    if means(field.name, Word.NAME) and len(texts) > 2:
        return Personal.NAME
    is_crowd = share(_is_name) > max(0.25, (_CROWD - 1) / len(texts))
    return Personal.NAME if is_crowd and not _is_thing(field) else None


def _is_thing(field: Field) -> bool:
    """Return whether a field is named as something that may be called like a person."""
    return mentions(words(field.path), Word.THING) and not ends_with(field.name, Word.USER)


def _is_ip(text: str) -> bool:
    """Return whether a text is an IP address, perhaps with a port, a mask or more proxies."""
    host = re.sub(r"^\[(.*)\](:\d+)?$|^([\d.]+):\d+$", r"\1\3", re.split(r"[,/ ]", text)[0])
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    if address.version == 6:
        return True
    # A version of four parts has small numbers and at most one large one: 4.2.1.187, 120.0.0.0.
    first, *rest = address.packed
    large = sum(part > 31 for part in rest)
    return large > 1 or (large == 1 and first == 10) or (first > 31 and any(rest[1:]))


def _is_phone(text: str) -> bool:
    digits = sum(map(str.isdigit, text))
    return 9 - text.startswith("+") <= digits <= 15 and bool(
        _PHONE.fullmatch(text) and not _DATE.match(text)
    )


def _is_name(text: str) -> bool:
    plain = unicodedata.normalize("NFKD", text.lower())
    parts = re.split(r"[ ,.'-]+", "".join(c for c in plain if not unicodedata.combining(c)))
    parts = [part for part in parts if part]
    return len(parts) <= 5 and all(map(str.isalpha, parts)) and not COMMON_NAMES.isdisjoint(parts)


def _stands_for(field: Field, key: Field) -> bool:
    """Return whether each person keeps one value that few others have."""
    both = [
        pair for pair in zip(key.codes.tolist(), field.codes.tolist(), strict=True) if all(pair)
    ]
    people = {person for person, _ in both}
    is_kept = 20 < len(people) < 0.8 * len(both) and len(set(both)) < 1.02 * len(people)
    return is_kept and len(field.distinct) > 0.85 * len(people)
