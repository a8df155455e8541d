"""Drafts `features` from labelled impressions, with a note on each field that it leaves out."""

from typing import NamedTuple

from stream_ftrl.batches import Examples
from stream_ftrl.config.events import (
    POSITION,
    WHOLE_EVENT,
    FeatureSettings,
    ImpressionSettings,
    prefix_of,
)
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import ALL_OTHERS
from stream_ftrl.tools.check import readings, roles
from stream_ftrl.tools.check.fields import Field, Fields, groups_of
from stream_ftrl.tools.check.findings import Learnt
from stream_ftrl.tools.check.personal import is_keyed_by_person, is_user_id, personal_fields
from stream_ftrl.tools.check.readings import CATEGORY, Reading
from stream_ftrl.tools.check.shape import with_changes
from stream_ftrl.tools.check.trials import Entries, Trials
from stream_ftrl.tools.check.vocabulary import Word, ends_with, means

_FORGET = "is an id of people or their devices. `stream-ftrl snapshots forget` removes one."
_EXPLORE = "`explore` marks the item's id, so that /v1/choose gives new items a chance."
_HISTORY = "`history` needs fresh versions. Take it out if weights are served for hours."


class FeatureDraft(NamedTuple):
    """Settings with drafted features, and the fields and notes behind them."""

    settings: Settings
    fields: Fields
    notes: list[str]
    is_empty: bool


def draft_features(settings: Settings, examples: list[Examples], fields: Fields) -> FeatureDraft:
    """Return the features for some examples, of which `fields` has a part. Listed ones are kept."""
    listed = {name: entry for name, entry in settings.features.items() if name != ALL_OTHERS}
    absent = Learnt(settings, examples).absent if listed else []
    entries = {name: listed[name] for name in listed if name not in absent}
    is_whole = _has_feature(entries) and entries == settings.features
    if not is_whole:
        settings = with_changes(settings, [_paths(settings, fields, _has_feature(entries))])
    reader = _FieldReader(settings.impressions, fields, entries)
    entries = entries if is_whole else reader.entries(Trials(settings, examples))

    left_out = dict.fromkeys(absent, "never occurs") | reader.left_out
    for name, leak in Learnt(
        settings.model_copy(update={"features": entries}), examples
    ).leaks.items():
        left_out[name] = leak.cause.removeprefix(f"{name!r} ")
    entries = {name: entry for name, entry in entries.items() if name not in left_out}
    if is_empty := not _has_feature(entries):  # settings need one all the same
        entries |= dict.fromkeys(left_out, FeatureSettings(kind="ignore")) | {ALL_OTHERS: CATEGORY}
    notes = [f"Left out, since {name!r} {why}." for name, why in left_out.items()] + reader.notes
    return FeatureDraft(settings.model_copy(update={"features": entries}), fields, notes, is_empty)


def _has_feature(entries: Entries) -> bool:
    return any(entry.kind != "ignore" for entry in entries.values())


def _paths(settings: Settings, fields: Fields, has_listed: bool) -> dict[str, str | None]:
    """Return the paths of the logged prediction, and of the object that holds the features."""
    events = settings.impressions
    path = events.features if has_listed else roles.features_path(fields, events)
    outside = (field for own, field in fields.items() if not own.startswith(prefix_of(path)))
    ids = (field for field in outside if ends_with(field.name, Word.ID))
    is_free = not (has_listed or "features" in events.model_fields_set)
    if is_free and any(is_user_id(field) or means(field.name, *roles.ITEMS) for field in ids):
        path = WHOLE_EVENT  # the user's and the item's ids are too good to lose
    return {
        "features": path,
        "logged_prediction": events.logged_prediction or roles.find_prediction(fields),
    }


class _FieldReader:
    """Gives an entry to each field that is not `listed`, or else a reason in `left_out`."""

    def __init__(self, events: ImpressionSettings, fields: Fields, listed: Entries) -> None:
        self.notes: list[str] = []
        self.left_out: dict[str, str] = {}
        self._events = events
        self._fields = fields
        self._listed = listed

    def _candidates(self) -> dict[str, Field]:
        """Return the fields that may be features, by name, and note why the others are not."""
        events = self._events
        inner = prefix_of(events.features)
        holds = {path: what.value for path, what in personal_fields(self._fields).items()} | {
            events.request_id: "the request's id",
            events.id: "the impression's id",  # of several parts, some are worth learning
            events.time: "the impression's time",
            events.arm: "the experiment's arm",
            events.logged_prediction: roles.PREDICTION,
        }
        paths = [path for path in self._fields if not is_keyed_by_person(path)]
        if unnamed := len(self._fields) - len(paths) + self._fields.rarer:
            self.notes.append(
                f"Left out, since rare, or named by an address or a secret: {unnamed:,} fields."
            )
        candidates = {}
        for path in paths:
            if (name := path.removeprefix(inner)) in self._listed:
                continue
            if path in holds:
                self.left_out[name] = f"holds {holds[path]}"
            elif path.startswith(inner):
                candidates[name] = self._fields[path]
            else:
                self.left_out[path] = "lies outside impressions.features"
        return candidates

    def entries(self, trials: Trials) -> Entries:
        """Return an entry for each field that makes a feature."""
        fields = self._candidates()
        taken = {part for entry in self._listed.values() for part in entry.of}
        dots = readings.dots({name: fields[name] for name in fields if name not in taken})
        for entry in (dots | self._listed).values():
            for part in entry.of if entry.kind == "dot" else ():
                fields.pop(part, None)
        read = {name: readings.read(field, self._fields) for name, field in fields.items()}
        self.left_out |= {name: why for name, why in read.items() if isinstance(why, str)}
        usable = {name: each for name, each in read.items() if isinstance(each, Reading)}
        self.notes += [f"{name!r} {each.doubt}." for name, each in usable.items() if each.doubt]
        entries = trials.choose(usable)
        # A user may come back only after the sample's end.
        others = {name: entry for name, entry in entries.items() if not is_user_id(fields[name])}
        for name in trials.never_recurring(others):
            self.left_out[name] = "has values that do not recur"
            del entries[name]
        self._mark_positions(entries, fields)
        names = {fields[name]: name for name, entry in entries.items() if entry == CATEGORY}
        entries |= dots | self._listed
        self._mark_ids(entries, names, trials)
        return entries

    def _mark_positions(self, entries: Entries, fields: dict[str, Field]) -> None:
        """Turn the categories that say where an item was shown into positions."""
        slates = roles.slates_of(self._fields, self._events) or groups_of(self._fields.times)
        is_in_items = False
        for name in [name for name, entry in entries.items() if entry == CATEGORY]:
            field = fields[name]
            if name.endswith(POSITION) and is_in_items:
                self.left_out[name] = "repeats the position that the items hold"
                del entries[name]
            elif roles.is_position(field, slates):
                entries[name] = FeatureSettings(kind="position")
                is_in_items |= field.path.startswith(f"{self._events.each}.")
            elif ends_with(field.name, Word.RANK, Word.POSITION) and field.numbers is not None:
                self.notes.append(f"If {name!r} is where it was shown, give it `kind: position`.")

    def _mark_ids(self, entries: Entries, names: dict[Field, str], trials: Trials) -> None:
        """Have the item explored, and give it and the user history if that does no harm."""
        item, is_sure = roles.find_item(list(names), self._fields, self._events)
        if item and is_sure and not any(entry.explore for entry in entries.values()):
            entries[names[item]] = FeatureSettings(explore=True)
            self.notes.append(_EXPLORE)
        users = sorted(filter(is_user_id, names), key=lambda field: -field.presence)
        self.notes += [f"{names[user]!r} {_FORGET}" for user in users]
        ids = [names[field] for field in (*users[:1], item) if field and self._fields.times.any()]
        marked = {name: entries[name].model_copy(update={"history": True}) for name in ids}
        if marked and trials.is_history_harmless(entries, marked):
            entries |= marked
            self.notes.append(_HISTORY)
        elif marked:
            self.notes.append(f"The sample does not show `history` to be harmless for {ids!r}.")
