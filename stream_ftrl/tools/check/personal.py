"""Tells which fields of a sample identify a person: by their values, and else by their names."""

import ipaddress
import re
import unicodedata
from collections.abc import Callable
from enum import Enum
from typing import Any
from urllib.parse import unquote

from stream_ftrl.tools.check.fields import Flat, ObjectArray, canonical_text, columns, named, words

# Given and family names that are common somewhere, and are seldom a place or a plain word.
_GIVEN = """
aaron abdul adam adrian ahmad ahmed aisha akira alan albert alejandro aleksandr alessandro alex
alexander alexandra alexei ali alice alicia amanda amelia amina amir amit amy ana ananya andrea
andreas andrew andrzej angela anil anita ann anna anne anthony antonio arjun arthur ashley ayse
barbara ben benjamin betty bob brandon brenda brian bruno camila camille carl carlos carmen carol
caroline catherine charles chiara chinedu chloe chris christian christina christine christopher
claire clara claudia cynthia daniel daniela dave david deborah deepak dennis diana diego dmitri
donald donna dorothy douglas edward elena elizabeth ella emily emma eric erik erin ethan eva fatima
felix fernando francesca francesco francisco frank gabriel gary george giovanni giulia giuseppe
greg gregory hannah hans haruto hassan heather heidi helen henry hiroshi hugo hussein ian ibrahim
igor ines ingrid irina isabel isabella ivan jack jacob james jan jane janet jason javier jean
jeffrey jennifer jeremy jessica joao joe johan john jonas jonathan jorge jose joseph joshua juan
judy julia julie jurgen justin karen katarzyna kate katherine kathleen keith kelly kenji kenneth
kevin kimberly klaus kwame lars laura lauren lea lena leon liam linda lisa luca lucas lucia lucy
luis lukas manuel marco margaret maria marie mario mark marta martin mary mateo matteo matthew
mehmet mei melissa mia michael michelle miguel mike mohamed mohammed monica muhammad mustafa nancy
natalia nathan neha nicholas nicolas nicole nina noah olga oliver olivia omar oscar pablo pamela
patricia patrick paul paula pedro peter petra pierre piotr pooja priya rachel rafael rahul raj
rajesh ravi rebecca ricardo richard robert roberto ronald ruth ryan sabine samantha samuel sandra
sanjay sara sarah scott sean sebastian sergei sharon simon sofia sophia sophie stefan stephanie
stephen steve steven sunil susan sven takashi tatiana thomas tim timothy tom tyler ursula victor
vladimir walter wei william wolfgang yuki yusuf zeynep zoe
"""
_FAMILY = """
adams allen alvarez anderson andersson becker bernard bianchi chen choi clark costa davies davis
diaz dubois evans fernandez ferreira fischer garcia gomez gonzalez gupta hansen harris hernandez
hoffmann huang ivanov jensen johansson johnson jones kaya khan kim kowalski kumar lee lewis li liu
lopez martinez meyer miller moore muller murphy nakamura nguyen nielsen novak nowak okafor oliveira
patel pereira perez petrov ramirez roberts robinson rodriguez rossi russo sanchez sato schmidt
schneider sharma silva singh smith tanaka taylor thompson torres tran wagner walker wang watanabe
weber williams wilson wright wu yamamoto yang yilmaz zhang zhao
"""
COMMON_NAMES = frozenset((_GIVEN + _FAMILY).split())


class Personal(Enum):
    MAIL = "mail addresses"
    NAME = "people's names"
    PHONE = "phone numbers"
    IP = "IP addresses"
    SECRET = "secrets"
    ID = "ids of people or their devices"
    ALIAS = "a value of its own for each person"

    @property
    def is_id(self) -> bool:
        return self in (Personal.ID, Personal.ALIAS)


_SECRETS = r"password|secret|token"
# Where the values do not give it away, a field of such a name holds a hash or another id.
_IDS = (
    r"email|phone|telephone|msisdn|ip|ipv|ipaddress"
    r"|ifa|idfa|idfv|gaid|aaid|imei|userid|deviceid|d?p?id(sha|md)|mac(sha|md)"
)
_PHONES = r"(tele)?phone|msisdn|mobile|tel|cell|fax|whatsapp|caller"
_PEOPLE = r"user|customer|member|visitor|viewer|person|subscriber|contact|recipient|profile|traits"
_HOLDERS = rf"{_PEOPLE}|anonymous|cookie|device|android|advertising|install(ation)?|pseudo"
# A field such as `phone_model` or `ip_country` only describes.
_TRAITS = r"model|brand|type|os|country|region|city|campaign|domain|provider|version|count|template"
_THINGS = r"brand|city|town|place|product|title|store|shop|team|campaign|category"
_CODES = r"\w*id|sku|isbn|asin|ean|upc|gtin|code"

_MAIL = re.compile(
    r"[\w.+-]@(?:[\w-]{1,63}\.)+(?!(?:png|jpe?g|gif|webp|svg|avif)\b)[a-z]{2,}\b", re.IGNORECASE
)
_PHONE = re.compile(
    r"(tel:)?(\+(?!\d+\.\d+$)[1-9][\d ().-]+"  # international, and no signed decimal
    r"|(1[ .-])?(\(\d{2,5}\) ?\d{3,5}|\d{3}[ .-]\d{3})[ .-]?\d{4}"
    r"|\(?0\d{1,4}\)?([ ./-]{1,3}\d{2,8}){1,4})"
)
_DATE = re.compile(r"\d\d[ ./-]\d\d[ ./-](19|20)\d\d\b")
_MAC = re.compile(r"[\da-f]{2}([:-][\da-f]{2}){5}", re.IGNORECASE)
_JUDGED, _LONGEST, _FEW = 500, 2000, 20


def personal_fields(rows: list[Flat]) -> dict[str, Personal]:
    fields = {p: values for p, values in columns(rows).items() if not is_keyed_by_person(p)}
    found = {path: what for path in fields if (what := _judge(path, fields[path]))}
    keys = [path for path in found if found[path] in (Personal.ID, Personal.MAIL, Personal.PHONE)]
    for path, values in fields.items():
        is_text = path not in found and all(isinstance(value, str) for value in values)
        if is_text and any(_stands_for(rows, path, key) for key in keys[:5]):
            found[path] = Personal.ALIAS
    return found


def is_keyed_by_person(path: str) -> bool:
    """Whether the path itself holds an address, as that of a map's member may."""
    numbers = re.findall(r"\d+(?:\.\d+){3}|\+\d{8,}", path)
    return bool(_MAIL.search(path)) or any(_is_ip(n) or _is_phone(n) for n in numbers)


def _judge(path: str, values: list[Any]) -> Personal | None:
    lists = (v if isinstance(v, list) else [v] for v in values if not isinstance(v, ObjectArray))
    distinct = dict.fromkeys(canonical_text(item) for each in lists for item in each)
    texts = [text[:_LONGEST].strip() for text in list(distinct)[:_JUDGED] if text.strip()]
    if set(texts) <= {"true", "false", "0", "1"}:
        return None

    def share(test: Callable[[str], object]) -> float:
        return sum(bool(test(text)) for text in texts) / len(texts)

    own, whole = " ".join(words(path)), " ".join(words(path.replace(".", "_")))
    if share(lambda text: _MAIL.search(unquote(text))) > 0.02:
        return Personal.MAIL
    if share(_is_ip) > 0.3 and not named(path, r"\w*version|ver|build|release|firmware"):
        return Personal.IP
    if share(_is_phone) > 0.3:
        return Personal.PHONE
    # Bare digits could as well be an id, unless the name or a leading zero says otherwise.
    bare = r"\d{7,15}" if named(path, _PHONES) else r"0[1-9]\d{8,10}"
    if share(re.compile(bare).fullmatch) > 0.8 and not named(path, _CODES):
        return Personal.PHONE
    if re.search(rf"\b({_PEOPLE}|first|last|full|given|family|sur|nick) ?(display )?name$", whole):
        return Personal.NAME
    if len(texts) >= 5 and share(_is_name) > 0.25 and not re.search(rf"\b({_THINGS})\b", whole):
        return Personal.NAME
    is_id = re.search(rf"\b({_HOLDERS}) (id|uid|uuid|guid)$", whole) and len(texts) > _FEW
    if is_id or share(_MAC.fullmatch) > 0.5:
        return Personal.ID
    if re.search(rf"\b({_TRAITS})( id| name| code)?$", own):
        return None
    if named(path, _SECRETS):
        return Personal.SECRET
    return Personal.ID if named(path, _IDS) else None


def _is_ip(text: str) -> bool:
    """Also with a port or a mask, or at the head of a list of proxies."""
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


def _stands_for(rows: list[Flat], path: str, key: str) -> bool:
    """Whether each person keeps one value that few others have, as with a name or a hash."""
    both = [(canonical_text(row[key]), row[path]) for row in rows if key in row and path in row]
    pairs = set(both)
    people, values = ({pair[side] for pair in pairs} for side in (0, 1))
    recur = _FEW < len(people) < 0.8 * len(both)
    return recur and len(pairs) < 1.02 * len(people) and len(values) > 0.85 * len(people)
