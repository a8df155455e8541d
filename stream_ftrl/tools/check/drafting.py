"""`check --draft`: settings that fit a sample, which are then checked as a user's would be."""

import textwrap
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import yaml

from stream_ftrl.batches import FILTERED, Side
from stream_ftrl.config.base import MINUTE, format_duration
from stream_ftrl.config.events import POSITION, TIMESTAMP, FeatureSettings, prefix_of
from stream_ftrl.config.loading import build_settings
from stream_ftrl.config.settings import CLIENT_SECTIONS, Settings
from stream_ftrl.events.features import ALL_OTHERS
from stream_ftrl.tools.check.features import (
    choose_features,
    dots,
    features_path,
    item_path,
    logged_predictions,
    number_arrays,
)
from stream_ftrl.tools.check.fields import (
    RECORD,
    Flat,
    Real,
    columns,
    flat_rows,
    named,
    slate_paths,
    with_sole_elements,
    words,
)
from stream_ftrl.tools.check.findings import PROFILED, Findings, all_problems, examine
from stream_ftrl.tools.check.funnel import has_types, winners
from stream_ftrl.tools.check.linking import REQUEST_WORDS, find_request
from stream_ftrl.tools.check.matching import round_window
from stream_ftrl.tools.check.personal import personal_fields
from stream_ftrl.tools.check.sampling import Samples
from stream_ftrl.tools.check.shape import Guess, guess_shape
from stream_ftrl.tools.check.table import TableSample, examine_table
from stream_ftrl.trainer.leaks import Leak

NEEDS_EDIT = "the draft needs an edit: "
_HEAD = """\
# A draft. Keep only the features that your ad server has when it scores:
# a field that is filled in after the click would leak the label.
# Of the client properties only the address is copied, so add any credentials again.
"""
_FOUND = """\
# An impression is learnt only if an event of {where!a} names it.
# To replay or check files, give the file that has those with --only-if too.
"""
_TABLE = """\
# The label is {label!a}. A table shows no topics, clicks or delays: before you run, name the
# topics and draft again from them, with -c and this file.
"""
_NO_FEATURE = "any feature, since each field is an id, a time or a constant: list some"
_ALWAYS_SHOWN = {"topic", "format", "id", "time", "features"}


class Draft(dict[str, Any]):
    """Drafted settings, as a dict that `fit` takes. It shows as YAML, with its problems."""

    def __init__(self, tree: dict[str, Any], notes: str, problems: list[str]) -> None:
        super().__init__(tree)
        self._notes = notes
        self.problems = problems
        """Empty if the draft passes `check`."""

    @property
    def text(self) -> str:
        """The settings file, with its notes."""
        tree = yaml.safe_dump(dict(self), sort_keys=False, allow_unicode=True, width=100)
        return _HEAD + self._notes + tree

    def __repr__(self) -> str:
        problems = "".join(f"{NEEDS_EDIT}{problem}.\n" for problem in self.problems)
        return self.text + textwrap.indent(problems, "# ")


def draft(settings: Settings, sample: TableSample | Samples) -> Draft:
    """Return the settings that fit a sample. What `settings` has chosen is kept where it works."""
    if isinstance(sample, TableSample):
        return _draft_table(sample)
    return _draft_events(settings, sample)


def _draft_events(settings: Settings, samples: Samples) -> Draft:
    as_given = examine(settings, samples)
    shaped, samples, doubts, _, hints = _shaped(settings, samples, as_given)
    surveyed = as_given if shaped is settings else examine(shaped, samples)
    if (narrowed := _with_only_if_window(_with_winners(shaped, surveyed), surveyed)) is not shaped:
        shaped, surveyed = narrowed, examine(narrowed, samples)
    rows = _impressions(surveyed, shaped.impressions.each)
    shaped = _with_grace(_with_request(shaped, settings, rows), surveyed)
    drafted, found, left_out = _with_features(shaped, surveyed.absent, rows)
    if not found and not doubts:
        doubts.append(_NO_FEATURE)
    findings = examine(drafted, samples)
    matching = findings.matching
    drafted, notes = _without_leaks(drafted, findings.leaks)
    notes += hints + _explore_note(drafted)
    if drafted.only_if and not settings.only_if:
        notes += _FOUND.format(where=drafted.only_if.where)
    if matching.shortfall:
        notes += f"# No window is suggested, since the sample is {matching.shortfall}.\n"
    chosen = "window" in settings.join.model_fields_set and len(matching.delays) > 0
    keep = chosen and np.mean(matching.delays <= settings.join.window) >= 0.99
    tree = _tree(drafted, None if keep else matching.window)
    early = matching.fresh_window or settings.fresh.window
    window = settings.join.window if keep or not matching.window else matching.window
    if "fresh" not in tree and early < window:
        grace = _grace(surveyed, settings.fresh.grace)
        if grace < drafted.join.grace or grace == settings.fresh.grace:
            tree["fresh"] = {"enabled": True, "window": format_duration(early)}
            if grace != settings.fresh.grace:
                tree["fresh"]["grace"] = format_duration(grace)
        else:
            notes += "# The fresh layer stays off, since records arrive too far out of order.\n"
    clients = {name: getattr(settings, name) for name in CLIENT_SECTIONS}
    problems = [f"could not work out {doubt}" for doubt in doubts]
    if not problems:
        written = build_settings(tree | clients)
        problems = all_problems(written, samples, examine(written, samples))
    return _finished(settings, tree, left_out + notes, problems)


def _draft_table(sample: TableSample) -> Draft:
    settings, rows = sample.settings, sample.rows
    listed = settings.features.keys() - {ALL_OTHERS}
    absent = examine_table(settings, sample).absent if listed else []
    shaped = _with_request(settings, settings, rows) if sample.timed else settings
    drafted, found, notes = _with_features(shaped, absent, _by_whole_columns(sample))
    findings = examine_table(drafted, sample)
    drafted, leaks = _without_leaks(_with_same_names_for_clicks(drafted), findings.leaks)
    notes += leaks + _explore_note(drafted) + _TABLE.format(label=sample.label)
    tree = _tree(drafted, None)
    for name in sorted(leak.name for leak in findings.leaks if named(leak.name, "weights?")):
        notes += f"# If {name!a} weighs rows that were downsampled, give it to `fit` as --weight.\n"
    if not sample.timed:
        if "time" not in settings.impressions.model_fields_set:
            del tree["impressions"]["time"]  # `fit` would insist on that column
        notes += "# No column is plainly the time. If one is, draft again with --time.\n"
    problems = (examine_table(drafted, sample) if leaks else findings).problems
    problems = problems if found else [f"could not work out {_NO_FEATURE}"]
    return _finished(settings, tree, notes, problems)


def _by_whole_columns(sample: TableSample) -> list[Flat]:
    """The sample, with each number as text or as a fraction if other rows of its column are."""
    texts = {path for path, found in sample.numbers.items() if not found.only}
    reals = {path for path, found in sample.numbers.items() if found.only and found.fractions}

    def typed(path: str, value: Any) -> Any:
        if path in texts and type(value) in (int, Real):
            return str(value)
        return Real(f"{value}.5") if path in reals and type(value) is int else value

    return [{path: typed(path, value) for path, value in row.items()} for row in sample.rows]


def _with_same_names_for_clicks(settings: Settings) -> Settings:
    """A table shows no click events, so they are taken to name things as its columns do."""
    names = {"id", "time", "time_format", "request_id"} - settings.clicks.model_fields_set
    clicks = settings.clicks.model_copy(update=settings.impressions.model_dump(include=names))
    return settings.model_copy(update={"clicks": clicks})


def _explore_note(settings: Settings) -> str:
    note = "# `explore` marks the item's id, so that /v1/choose gives new items a chance.\n"
    return note if any(field.explore for field in settings.features.values()) else ""


def _finished(settings: Settings, tree: dict[str, Any], notes: str, problems: list[str]) -> Draft:
    if settings.schema_registry and "schema_registry" not in tree:
        notes += "# Add schema_registry.url again. It is left out, since it may hold a secret.\n"
    return Draft(tree, notes, problems)


def _without_leaks(settings: Settings, leaks: list[Leak]) -> tuple[Settings, str]:
    """And the notes that say why."""
    ignored = {leak.name: FeatureSettings(kind="ignore") for leak in leaks}
    kept = {name: field for name, field in settings.features.items() if name not in ignored}
    features = kept if kept and ALL_OTHERS not in kept else kept | ignored
    notes = "".join(f"# Left out, since {leak.cause}.\n" for leak in leaks)
    return settings.model_copy(update={"features": features}), notes


def _tree(settings: Settings, window: int | None) -> dict[str, Any]:
    """Settings as plain data. Client properties are left out: they may hold secrets."""
    rest = settings.model_dump(mode="json", exclude_defaults=True, exclude=set(CLIENT_SECTIONS))
    tree: dict[str, Any] = {"name": rest.pop("name")}
    if servers := settings.kafka.get("bootstrap.servers"):
        tree["kafka"] = {"bootstrap.servers": servers}
    if url := _public_url(settings.schema_registry.get("url", "")):
        tree["schema_registry"] = {"url": url}
    for side in settings.sides:
        shown = _ALWAYS_SHOWN | rest.pop(side.label, {}).keys()
        tree[side.label] = settings.events(side).model_dump(mode="json", include=shown)
    tree["features"] = {name: _short(field) for name, field in rest.pop("features").items()}
    if window:
        rest["join"] = rest.get("join", {}) | {"window": format_duration(window)}
    return tree | rest


def _short(field: dict[str, Any]) -> Any:
    if field.get("kind") == "position":
        return {"kind": "position"} | ({} if field.get("linear_only") else {"linear_only": False})
    return field if field.keys() - {"kind"} else field.get("kind", "category")


def _public_url(url: str) -> str | None:
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    return None if "@" in url or parts.query or parts.fragment else url


def _shaped(settings: Settings, samples: Samples, findings: Findings) -> Guess:
    """A shape that works is kept, unless it misses a slate's items or a third kind of event."""
    if findings.misshapen:
        return guess_shape(settings, samples)
    rows = [reading.rows() for reading in findings.readings]
    slates = not settings.impressions.each and slate_paths(rows[Side.IMPRESSIONS])
    others = "only_if" not in settings.model_fields_set and any(
        (reading.parse_errors == FILTERED).any() or has_types(own)
        for reading, own in zip(findings.readings, rows, strict=True)
    )
    unsorted = settings.only_if and not settings.only_if.where and has_types(rows[-1])
    if slates or others or unsorted:
        guess = guess_shape(settings, samples)
        if (guess.staged and (others or unsorted)) or (
            slates and guess.settings.impressions.each and not guess.doubts
        ):
            return guess
    return Guess(settings, samples, [])


def _with_winners(settings: Settings, findings: Findings) -> Settings:
    events = settings.impressions
    chosen = "only_if" in settings.model_fields_set
    if chosen or not (where := winners(findings.readings[Side.IMPRESSIONS].rows())):
        return settings
    events = events.model_copy(update={"where": where | events.where})
    return settings.model_copy(update={"impressions": events})


def _with_only_if_window(settings: Settings, findings: Findings) -> Settings:
    """A window that the user chose is kept, unless it loses much."""
    only_if, confirmation = settings.only_if, findings.confirmation
    if not (only_if and confirmation and len(delays := confirmation.matching.delays)):
        return settings
    suffices = only_if.window and np.mean(delays <= only_if.window) >= 0.99
    if suffices or confirmation.matching.zone:
        return settings
    # A poor sample suggests none, but join.window may be drafted too short to stand in.
    ample = round_window(2 * delays.max()) if 2 * delays.max() > MINUTE else None
    update = {"window": confirmation.matching.window or ample}
    return settings.model_copy(update={"only_if": only_if.model_copy(update=update)})


def _with_request(shaped: Settings, given: Settings, rows: list[Flat]) -> Settings:
    """The first part of an id is only a guess at the request: it may name a session or a user."""
    path = shaped.impressions.request_id
    occurs = any(path in row for row in rows)
    if path is None or (
        occurs and (path == given.impressions.request_id or named(path, REQUEST_WORDS))
    ):
        return shaped
    found = find_request(rows, path)
    if found == path or not (found or occurs):
        return shaped
    shown = shaped.impressions.model_copy(
        update={"request_id": found or given.impressions.request_id}
    )
    clicked = shaped.clicks.model_copy(update={"request_id": given.clicks.request_id})
    return shaped.model_copy(update={"impressions": shown, "clicks": clicked})


def _grace(findings: Findings, least: int) -> int:
    return max(reading.disorder.suggested(least) for reading in findings.readings)


def _with_grace(settings: Settings, findings: Findings) -> Settings:
    """A grace that the user chose is kept, unless it loses much."""
    update = {}
    for name in ("join", "fresh") if settings.fresh.enabled else ("join",):
        section = getattr(settings, name)
        fails = any(reading.disorder.loses_much(section.grace) for reading in findings.readings)
        if fails or "grace" not in section.model_fields_set:
            update[name] = section.model_copy(update={"grace": _grace(findings, section.grace)})
    return settings.model_copy(update=update)


def _with_features(
    settings: Settings, absent: list[str], rows: list[Flat]
) -> tuple[Settings, bool, str]:
    """Listed features that occur are kept. Others are drafted, unless the list is whole.

    Also returns whether there are any, and notes on what is left out.
    """
    events = settings.impressions
    listed = {n: f for n, f in settings.features.items() if n not in (*absent, ALL_OTHERS)}
    used = any(field.kind != "ignore" for field in listed.values())
    if used and listed == settings.features:
        return settings, True, ""
    if not used:
        events = events.model_copy(update={"features": features_path(rows, events)})
    around = max((row[TIMESTAMP] for row in rows), default=0)
    unfit = {path: what.value for path, what in personal_fields(rows).items()}
    logged = [path for path in (events.logged_prediction, *logged_predictions(rows)) if path]
    if logged:
        events = events.model_copy(update={"logged_prediction": logged[0]})
        unfit |= dict.fromkeys(logged, "the prediction of the model that this one would replace")
    if events.arm:
        unfit[events.arm] = "the experiment's arm"
    chances = [p for p in columns(rows) if words(p) in (["propensity"], ["propensity", "score"])]
    unfit |= dict.fromkeys(chances, "the chance of being shown, which is known only after scoring")
    inner = prefix_of(events.features)
    arrays = {path: length for path, length in number_arrays(rows).items() if path not in unfit}
    free = {p.removeprefix(inner): length for p, length in arrays.items() if p.startswith(inner)}
    spoken_for = {*listed, *(part for field in listed.values() for part in field.of)}
    kept = dots({name: length for name, length in free.items() if name not in spoken_for}) | listed
    paired = {inner + part for field in kept.values() if field.kind == "dot" for part in field.of}
    unfit |= {p: "arrays of numbers with no clear partner" for p in arrays if p not in paired}
    features = choose_features(rows, events, around, {*unfit, *paired}) | kept
    if not any(field.explore for field in kept.values()):
        plain = [inner + name for name, field in features.items() if field == FeatureSettings()]
        item = item_path(plain, rows, events)
        if item and (name := item.removeprefix(inner)) not in kept:
            features[name] = FeatureSettings(explore=True)
    left_out = {
        name: what
        for path, what in unfit.items()
        if path.startswith(inner) and (name := path.removeprefix(inner)) not in listed
    }
    notes = "".join(f"# Left out, since {n!a} holds {what}.\n" for n, what in left_out.items())
    others = {ALL_OTHERS: FeatureSettings()} | dict.fromkeys(
        left_out, FeatureSettings(kind="ignore")
    )
    update = {"impressions": events, "features": features or others}
    return settings.model_copy(update=update), bool(features), notes


def _impressions(findings: Findings, each: str | None) -> list[Flat]:
    """Each once, with its own time in the place of the record's timestamp."""
    records, events, *_ = findings.readings[Side.IMPRESSIONS]
    valid = np.flatnonzero(events.parse_errors == 0)
    if findings.confirmation and len(findings.confirmation.ids):
        valid = valid[np.isin(events.ids[valid], findings.confirmation.ids)]
    valid = valid[np.sort(np.unique(events.ids[valid], return_index=True)[1])][: 4 * PROFILED]
    rows, slates = flat_rows(records.take(valid)), np.cumsum(events.items == 0)
    for row in rows:
        at = valid[row[RECORD]]
        row[TIMESTAMP] = int(events.times[at])
        if each:
            row |= {RECORD: int(slates[at]), f"{each}.{POSITION}": int(events.items[at])}
    return with_sole_elements(rows)
