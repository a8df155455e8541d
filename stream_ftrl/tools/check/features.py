"""Drafts `features` from labelled impressions, with a note on each field that it leaves out."""

from stream_ftrl.batches import Examples
from stream_ftrl.config.events import POSITION, FeatureSettings, prefix_of
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import ALL_OTHERS
from stream_ftrl.tools.check import readings, roles
from stream_ftrl.tools.check.fields import Field, Fields, groups_of
from stream_ftrl.tools.check.findings import Learnt
from stream_ftrl.tools.check.personal import is_keyed_by_person, is_user_id, personal_fields
from stream_ftrl.tools.check.readings import CATEGORY, Reading
from stream_ftrl.tools.check.trials import Entries, Trials
from stream_ftrl.tools.check.vocabulary import Word, ends_with

_FORGET = "is an id of people or their devices. `stream-ftrl snapshots forget` removes one."
_EXPLORE = "`explore` marks the item's id, so that /v1/choose gives new items a chance."
_HISTORY = "`history` needs fresh versions. Take it out if weights are served for hours."


class FeatureDraft:
    """The features for some examples, of which `fields` has a part. Listed ones are kept."""

    def __init__(self, settings: Settings, examples: list[Examples], fields: Fields) -> None:
        self.notes: list[str] = []
        self._fields = fields
        self._events = settings.impressions
        listed = {name: entry for name, entry in settings.features.items() if name != ALL_OTHERS}
        absent = Learnt(settings, examples).absent if listed else []
        self._left_out = dict.fromkeys(absent, "never occurs")
        self._listed = features = {name: listed[name] for name in listed if name not in absent}
        is_used = any(entry.kind != "ignore" for entry in features.values())
        if not is_used or features != settings.features:
            found = {
                "logged_prediction": self._events.logged_prediction or roles.prediction(fields)
            }
            found |= {} if is_used else {"features": roles.features_path(fields, self._events)}
            self._events = self._events.model_copy(update=found)
            settings = settings.model_copy(update={"impressions": self._events})
            features = self._drafted(Trials(settings, examples))
        self.settings = settings.model_copy(update={"features": features})
        for name, leak in Learnt(self.settings, examples).leaks.items():
            self._left_out[name] = leak.cause.removeprefix(f"{name!r} ")
            del features[name]
        self.is_empty = all(entry.kind == "ignore" for entry in features.values())
        if self.is_empty:  # settings need one that is not
            features |= dict.fromkeys(self._left_out, FeatureSettings(kind="ignore"))
            features[ALL_OTHERS] = CATEGORY
        self.notes[:0] = [f"Left out, since {n!a} {why}." for n, why in self._left_out.items()]

    def _candidates(self) -> dict[str, Field]:
        """Return the fields that may be features, by name, and note why the others are not."""
        events = self._events
        inner = prefix_of(events.features)
        holds = {path: what.value for path, what in personal_fields(self._fields).items()} | {
            events.request_id: "the request's id",
            events.id_parts[0]: "the impression's id",  # a later part names the item
            events.time: "the impression's time",
            events.arm: "the experiment's arm",
            events.logged_prediction: roles.PREDICTION,
        }
        paths = [path for path in self._fields if not is_keyed_by_person(path)]
        if unnamed := len(self._fields) - len(paths) + self._fields.rarer:
            self.notes.append(f"Left out, since rare or named by an address: {unnamed:,} fields.")
        candidates = {}
        for path in paths:
            if (name := path.removeprefix(inner)) in self._listed:
                continue
            if path in holds:
                self._left_out[name] = f"holds {holds[path]}"
            elif path.startswith(inner):
                candidates[name] = self._fields[path]
            else:
                self._left_out[path] = "lies outside impressions.features"
        return candidates

    def _drafted(self, trials: Trials) -> Entries:
        """Return an entry for each field that makes a feature."""
        fields = self._candidates()
        taken = {part for entry in self._listed.values() for part in entry.of}
        dots = readings.dots({name: fields[name] for name in fields if name not in taken})
        for entry in (dots | self._listed).values():
            for part in entry.of if entry.kind == "dot" else ():
                fields.pop(part, None)
        read = {name: readings.read(field, self._fields) for name, field in fields.items()}
        self._left_out |= {name: why for name, why in read.items() if isinstance(why, str)}
        entries = trials.choose({name: r for name, r in read.items() if isinstance(r, Reading)})
        for name, entry in list(entries.items()):
            if why := readings.why_never_seen_again(fields[name], entry, self._fields):
                self._left_out[name] = why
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
                self._left_out[name] = "repeats the position that the items hold"
                del entries[name]
            elif roles.is_position(field, slates):
                entries[name] = FeatureSettings(kind="position")
                is_in_items |= field.path.startswith(f"{self._events.each}.")
            elif ends_with(field.name, Word.RANK, Word.POSITION) and field.is_numeric:
                self.notes.append(f"If {name!a} is where it was shown, give it `kind: position`.")

    def _mark_ids(self, entries: Entries, names: dict[Field, str], trials: Trials) -> None:
        """Have the item explored, and give it and the user history if that does no harm."""
        item, is_sure = roles.find_item(list(names), self._fields, self._events)
        if item and is_sure and not any(entry.explore for entry in entries.values()):
            entries[names[item]] = FeatureSettings(explore=True)
            self.notes.append(_EXPLORE)
        users = sorted(filter(is_user_id, names), key=lambda field: -field.presence)
        self.notes += [f"{names[user]!a} {_FORGET}" for user in users]
        ids = [names[field] for field in (*users[:1], item) if field and self._fields.times.any()]
        marked = {name: entries[name].model_copy(update={"history": True}) for name in ids}
        if marked and trials.is_history_harmless(entries, marked):
            entries |= marked
            self.notes.append(_HISTORY)
        elif marked:
            self.notes.append(f"The sample does not show `history` to be harmless for {ids!a}.")
