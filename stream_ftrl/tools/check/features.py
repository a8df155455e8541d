"""Drafts `features` from labelled impressions, with a note on each field that it leaves out."""

from stream_ftrl.batches import Bools, Examples
from stream_ftrl.config.events import POSITION, FeatureSettings, prefix_of
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import ALL_OTHERS
from stream_ftrl.tools.check import readings, roles
from stream_ftrl.tools.check.fields import Field, Fields, groups_of
from stream_ftrl.tools.check.findings import Learnt
from stream_ftrl.tools.check.personal import is_keyed_by_person, is_user_id, personal_fields
from stream_ftrl.tools.check.readings import CATEGORY
from stream_ftrl.tools.check.trials import Entries, Trials
from stream_ftrl.tools.check.vocabulary import Word, ends_with, mentions

_IGNORED = FeatureSettings(kind="ignore")


class FeatureDraft:
    """The features for some examples. What the user has listed is kept, if it occurs."""

    def __init__(
        self, settings: Settings, examples: list[Examples], fields: Fields, labels: Bools
    ) -> None:
        """`fields` has some of the examples, and `labels` their labels."""
        self.settings = settings
        self.notes: list[str] = []
        self._fields = fields
        self._labels = labels
        self._left_out: dict[str, str] = {}
        listed = {name: entry for name, entry in settings.features.items() if name != ALL_OTHERS}
        for name in Learnt(settings, examples).absent if listed else ():
            self._left_out[name] = "never occurs"
            del listed[name]
        self._listed = listed
        features = listed
        is_used = any(entry.kind != "ignore" for entry in listed.values())
        if not is_used or listed != settings.features:
            self._find_paths(keeps_features=is_used)
            features = self._drafted(Trials(self.settings, examples))
        for name, leak in Learnt(self._with(features), examples).leaks.items() if features else ():
            self._left_out[name] = leak.cause.removeprefix(f"{name!r} ")
            del features[name]
        self.is_empty = all(entry.kind == "ignore" for entry in features.values())
        others = {ALL_OTHERS: CATEGORY} | dict.fromkeys(self._left_out, _IGNORED)
        self.settings = self._with(others if self.is_empty else features)
        self.notes[:0] = [
            f"Left out, since {name!a} {why}." for name, why in self._left_out.items()
        ]

    def _with(self, features: Entries) -> Settings:
        return self.settings.model_copy(update={"features": features})

    def _find_paths(self, keeps_features: bool) -> None:
        """Find the object that holds the features, and the prediction that was logged."""
        events = self.settings.impressions
        found = {} if keeps_features else {"features": roles.features_path(self._fields, events)}
        if not events.logged_prediction:
            found |= {
                "logged_prediction": f.path for f in self._fields.values() if _is_prediction(f)
            }
        self.settings = self.settings.model_copy(
            update={"impressions": events.model_copy(update=found)}
        )

    def _candidates(self) -> dict[str, Field]:
        """Return the fields that may be features by name, and note why the others are not."""
        events = self.settings.impressions
        inner = prefix_of(events.features)
        causes = {
            path: f"holds {what.value}" for path, what in personal_fields(self._fields).items()
        }
        causes |= {
            events.request_id or "": "holds the request's id",
            events.id_parts[0]: "holds the impression's id",  # a later part names the item
            events.time: "holds the impression's time",
            events.arm or "": "holds the experiment's arm",
        }
        candidates = {}
        for path, field in self._fields.items():
            name = path.removeprefix(inner)
            if _is_prediction(field) or path == events.logged_prediction:
                causes[path] = "holds the prediction of the model that this one would replace"
            if is_keyed_by_person(path):
                self._left_out["*"] = "stands here for fields that have an address in their name"
            elif path in causes or not path.startswith(inner):
                self._left_out[name] = causes.get(path, "lies outside impressions.features")
            else:
                candidates[name] = field
        if self._fields.rarer:
            self.notes.append(
                f"Left out, since they are the rarest: {self._fields.rarer:,} fields."
            )
        for name in self._listed:
            self._left_out.pop(name, None)
        return {name: field for name, field in candidates.items() if name not in self._listed}

    def _drafted(self, trials: Trials) -> Entries:
        """Return an entry for each field that makes a feature."""
        fields = self._candidates()
        lengths = {
            n: size for n, f in fields.items() if (size := readings.vector_length(f)) is not None
        }
        taken = {part for entry in self._listed.values() for part in entry.of}
        dots = readings.dots({name: size for name, size in lengths.items() if name not in taken})
        taken |= {part for entry in dots.values() for part in entry.of}
        for name in lengths.keys() - taken:
            self._left_out[name] = "holds arrays of numbers with no clear partner"

        entries: Entries = {}
        rivals: Entries = {}
        for name in (name for name in fields if name not in lengths):
            reading = readings.read(fields[name], self._fields, self._labels)
            if isinstance(reading, str):
                self._left_out[name] = reading
                continue
            entries[name] = reading.entry
            rivals |= {name: reading.rival} if reading.rival else {}
        entries |= trials.winners(entries, rivals) if rivals else {}
        for name, entry in list(entries.items()):
            if cause := self._why_not_learnt(fields[name], entry):
                self._left_out[name] = cause
                del entries[name]

        categories = {name: fields[name] for name, entry in entries.items() if entry == CATEGORY}
        self._mark_positions(entries, categories)
        entries |= dots | self._listed
        self._mark_ids(
            entries, {n: f for n, f in categories.items() if entries.get(n) == CATEGORY}, trials
        )
        return entries

    def _why_not_learnt(self, field: Field, entry: FeatureSettings) -> str | None:
        """Return why a field's values would not be seen again, if that is so."""
        if entry.kind == "number" or entry.separator or is_user_id(field):
            return None  # a sample may be too short for a user to come back
        if ends_with(field.name, Word.ID) and mentions(field.name, Word.SESSION, Word.REQUEST):
            return "holds ids that are gone before they can be learnt"
        return None if readings.recurs(field, self._fields) else "has values that do not recur"

    def _mark_positions(self, entries: Entries, categories: dict[str, Field]) -> None:
        events = self.settings.impressions
        slates = roles.slates_of(self._fields, events) or groups_of(self._fields.times)[:500]
        has_own = False
        for name, field in categories.items():
            if name.endswith(POSITION) and has_own:
                self._left_out[name] = "repeats the position that the items hold"
                del entries[name]
            elif roles.is_position(field, slates):
                entries[name] = FeatureSettings(kind="position")
                has_own |= field.path.startswith(f"{events.each}.")
            elif ends_with(field.name, Word.RANK) and field.is_numeric:
                self.notes.append(
                    f"If {name!a} is where an item was shown, give it `kind: position`."
                )

    def _mark_ids(self, entries: Entries, categories: dict[str, Field], trials: Trials) -> None:
        """Have the item's id explored, and give it and the user's id history if that is harmless."""
        names = {field: name for name, field in categories.items()}
        item, is_sure = roles.find_item(list(names), self._fields, self.settings.impressions)
        if item and is_sure and not any(entry.explore for entry in entries.values()):
            entries[names[item]] = FeatureSettings(explore=True)
            self.notes.append("`explore` marks the item's id, so that /v1/choose tries new items.")
        users = sorted(filter(is_user_id, names), key=lambda field: -field.presence)
        for user in users:
            self.notes.append(
                f"{names[user]!a} is an id of people or their devices. "
                "`stream-ftrl snapshots forget` removes one from the model."
            )
        ids = [names[field] for field in (*users[:1], item) if field and self._fields.times.any()]
        marked = {name: entries[name].model_copy(update={"history": True}) for name in ids}
        if marked and trials.is_history_harmless(entries, marked):
            entries |= marked
            self.notes.append(
                "`history` needs fresh versions. Take it out if you serve old weights."
            )
        elif marked:
            self.notes.append(
                f"No `history` for {ids!a}: the sample does not show that it is harmless."
            )


def _is_prediction(field: Field) -> bool:
    is_named = mentions(field.name, Word.PREDICTION)
    return (
        is_named
        and float in field.types
        and field.is_numeric
        and 0 <= min(field.values) <= max(field.values) <= 1
    )
