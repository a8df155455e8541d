"""All that a draft takes a name to mean. Names settle only what the sample leaves open."""

import re
from enum import Enum


class Word(Enum):
    """A meaning, with a pattern of the words that have it. A few span two words."""

    # Kinds of event
    TYPE = r"(event |detail |message )?(type|kind)|event|event ?name|action|table"
    IMPRESSION = r"imps?|\w*impress\w*"
    SEEN = r"(in)?view\w*|visib\w*|seen|render\w*|show\w*|display\w*|expos\w*|serve\w*|beacon"
    CLICK = r"\w*click\w*|clk|tap\w*|select\w*"
    BID = r"bid\w*"
    WON = r"wins?|won|winner|winnotice|[nb]url|bill\w*"
    LOST = r"loss\w*|los[et]|lurl|outbid|nobid"
    OUTCOME = (
        r"purchas\w*|order\w*|conver\w*|cart|basket|checkout|buy|bought|sale|transaction|pay\w*"
        r"|install\w*|signup|subscri\w*|refund\w*|liked?|shared?|follow(ed)?|comment|forward"
        r"|saved?|wishlist"
    )
    GESTURE = (
        r"hover\w*|mouse\w*|focus\w*|scroll\w*|dwell|quartile|midpoint|complete\w*"
        r"|dismiss\w*|closed?|skip\w*"
    )
    PAGE = r"page\w*|screen\w*"

    # What an id is of
    ID = r"(user|session|device|ad|cr|imp|tag)?id|[ug]?uid|sku|idf[av]|ifa|[ga]aid|hash|sha|md"
    EVENT_ID = r"((imp|impression|event) )?(id|uuid)|impid"
    CODE = r"isbn|asin|ean|upc|gtin|code"
    VERSION = r"\w*version|ver|build|release|firmware"
    REQUEST = r"req|request\w*|auction\w*|page(view|load)?|pv|slate|list|feed|search|response"
    SESSION = r"session\w*|sess|sid|visit|trace"
    USER = (
        r"users?|userid|uid|viewer|visitor|customer|member|subscriber|person|profile|traits"
        r"|anonymous|cookie|device(id)?|contact|recipient|reviewer|idf[av]|ifa|[ga]aid"
    )
    AD = r"(ad|advert|advertisement|creative|banner)s?( id)?|(creative|banner|cr)id|bid adid"
    GOODS = r"(item|product|sku|listing|offer|promotion|promo)s?( ?id)?"
    CONTENT = r"(post|article|video|story|content|doc|document|track|job|news|movie)s?( ?id)?"
    CONTEXT = r"context|query|site|app|publisher|referr?er|seed|anchor|source|current|cart|basket"
    THING = (
        r"advertiser|artist|actor|author|creator|brand|title|store|shop|team|campaign|category"
        r"|city|town|place|dma|product|query|keywords?|seller|merchant|publisher|channel|headline"
        r"|director|singer|performer|designer"
    )

    # What a value is
    TIME = r"\w*time|\w*stamp|ts|at|date|when|created|epoch"
    SHOWN_TIME = (
        r"((event|imp|impression|shown|served|request|log|created) )?"
        r"(time|time ?stamp|date ?time|ts|at|date)( (utc|ms|millis|micros))?"
    )
    TRANSPORT = r"sent|received|ingest\w*|process\w*|collector|etl|load\w*|original|dvce|client"
    PAST = r"first|last|prev\w*|recent\w*|history|updated"
    POSITION = r"pos|position"
    RANK = r"rank|index|idx|slot|placement|zone|unit|tag(id)?"
    AMOUNT = (
        r"count|num|total|price|cost|amount|cents|micros|age|score|duration|seconds|ms|msec|days"
        r"|length|views|visits|clicks|likes|followers|quantity|revenue|distance|floor|bid"
    )
    VECTOR = r"vec(tor)?s?|emb(ed(ding)?)?s?|factors|latent"
    LABEL = r"((is|was|has) )?(click(ed)?|clk|label|target|y)"
    REWARD = r"rewards?( value)?|label|outcome|feedback|((is|was) )?click(ed)?"
    PREDICTION = (
        r"p ?(ctr|click)|(pred|predicted|expected|estimated) (ctr|click\w*)|prediction"
        r"|(click|ctr) (pred|prob\w*)|model score"
    )
    PROPENSITY = r"propensity( score)?"
    NAME = r"(first|last|full|given|family|sur|nick|user|customer|member) ?(display )?name"
    PHONE = r"((tele)?phone|msisdn|mobile|tel|cell|fax|whatsapp|caller)( ?(number|no))?|contact no"
    IP = r"ip|ipv|ipaddress"
    SECRET = r"passw(or)?d( hash)?|pwd|secret|token|(api|access|private|session) ?key|authorization"


def words(name: str) -> str:
    """Return a name as words in lower case, with spaces between them."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def own_name(path: str) -> str:
    """Return a field's name in words: a pair's key, and for a bare `id` its object's name too."""
    if pair := re.search(r"=([^]]*)\]\.(?:v|val|\w*value)\b[^[]*$", path, re.IGNORECASE):
        return words(pair[1])
    parent, _, name = path.rpartition(".")
    if words(name) in ("id", "adid", "name"):
        name = f"{parent.rpartition('.')[2]} {name}"
    return words(name).removeprefix("features ")


def mentions(name: str, *meanings: Word) -> bool:
    """Return whether any word of a name, as `words` gives it, has one of the meanings."""
    return any(re.search(rf"\b({meaning.value})\b", name) for meaning in meanings)


def means(name: str, *meanings: Word) -> bool:
    """Return whether a whole name has one of the meanings."""
    return any(re.fullmatch(meaning.value, name) for meaning in meanings)


def ends_with(name: str, *meanings: Word) -> bool:
    """Return whether a name's last word, which says what it holds, has one of the meanings."""
    return any(re.search(rf"\b({meaning.value})$", name) for meaning in meanings)
