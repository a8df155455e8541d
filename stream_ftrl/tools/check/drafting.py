"""`check --draft`: settings that fit a sample, which are then checked as a user's would be."""

import textwrap
from typing import Any

import yaml

from stream_ftrl.batches import Side
from stream_ftrl.config.events import POSITION, FeatureSettings
from stream_ftrl.config.loading import build_settings
from stream_ftrl.config.settings import CLIENT_SECTIONS, Settings
from stream_ftrl.join.rehearsal import examples_of
from stream_ftrl.join.timing import with_timing
from stream_ftrl.sources.samples import Samples
from stream_ftrl.tools.check.features import FeatureDraft, draft_features
from stream_ftrl.tools.check.fields import Fields, profile
from stream_ftrl.tools.check.findings import examine
from stream_ftrl.tools.check.rewards import find_rewards
from stream_ftrl.tools.check.roles import find_request
from stream_ftrl.tools.check.shape import Shape, find_shape, with_changes
from stream_ftrl.tools.check.table import TableSample, examine_table
from stream_ftrl.tools.check.vocabulary import Word, mentions, words

NEEDS_EDIT = "the draft needs an edit: "
_HEAD = (
    "A draft. Keep only the features that your ad server has when it scores:",
    "a field that is filled in after the click would leak the label.",
    "Of the client properties only the address is copied, so add any credentials again.",
)
_NO_FEATURE = "any feature, since each field is left out for the reason above: list some"
_ALWAYS_SHOWN = {"topic", "format", "id", "time", "features"}


class Draft(dict[str, Any]):
    """Drafted settings, as a dict that `fit` takes. It shows as YAML, with its problems."""

    def __init__(self, tree: dict[str, Any], notes: list[str], problems: list[str]) -> None:
        super().__init__(tree)
        self._notes = notes
        self.problems = problems
        """Empty if the draft passes `check`."""

    @property
    def text(self) -> str:
        """The settings file, with its notes."""
        tree = yaml.safe_dump(dict(self), sort_keys=False, allow_unicode=True, width=100)
        return "".join(f"# {note}\n" for note in (*_HEAD, *self._notes)) + tree

    def __repr__(self) -> str:
        problems = "".join(f"{NEEDS_EDIT}{problem}.\n" for problem in self.problems)
        return self.text + textwrap.indent(problems, "# ")


def draft(settings: Settings, sample: TableSample | Samples) -> Draft:
    """Return the settings that fit a sample. What `settings` has chosen is kept where it works."""
    notes: list[str] = []
    if settings.schema_registry and not _public_url(settings):
        notes.append("Add schema_registry.url again. It is left out, since it may hold a secret.")
    if isinstance(sample, TableSample):
        return _draft_table(sample, notes)
    return _draft_events(settings, sample, notes)


def _draft_events(given: Settings, samples: Samples, notes: list[str]) -> Draft:
    shape = find_shape(given, samples)
    if _is_no_better(shape, given):
        shape = shape._replace(settings=given, doubts=[])
    features, timing_notes = _fit_events(shape)
    doubts = shape.doubts
    notes += shape.notes
    if features.is_empty and features.fields:
        doubts = doubts or [_NO_FEATURE]

    # `where: {}` says that all are clicks. Any other that is given settles a doubt.
    is_given = "where" in given.clicks.model_fields_set
    are_all_clicks = is_given and not given.clicks.where
    if shape.funnel and features.fields and not (doubts or are_all_clicks):
        where, doubt = find_rewards(features.settings, shape.samples, features.fields, shape.funnel)
        doubts = [doubt] if doubt and not is_given else []
        if where:
            notes.append(f"Only events with {where} are clicks. The others stand for no click.")
            narrowed = with_changes(
                shape.settings, [{}, {"where": shape.settings.clicks.where | where}]
            )
            features, timing_notes = _fit_events(shape._replace(settings=narrowed))

    tree = _tree(features.settings)
    problems = [f"could not work out {doubt}" for doubt in doubts]
    if not problems:
        clients = {name: getattr(given, name) for name in CLIENT_SECTIONS}
        problems = examine(build_settings(tree | clients), shape.samples).problems
    return Draft(tree, features.notes + notes + timing_notes, problems)


def _is_no_better(shape: Shape, given: Settings) -> bool:
    """Return whether the given settings work, and the search has only found other ids or times."""
    found = shape.settings
    if (shape.funnel and shape.doubts) or found.sides != given.sides:
        return False
    ours, theirs = ([each.events(side) for side in given.sides] for each in (given, found))
    if any(a.where != b.where for a, b in zip(ours, theirs, strict=True)):
        return False
    if given.impressions.each != found.impressions.each:
        return False
    is_same = list(map(dict, ours)) == list(map(dict, theirs))
    return not (shape.funnel and is_same) and not examine(given, shape.samples).misshapen


def _fit_events(shape: Shape) -> tuple[FeatureDraft, list[str]]:
    """Return the windows, the request and the features for a shape, and notes on the windows."""
    settings, notes = with_timing(shape.settings, shape.samples)
    # A slate's items are given their positions only if those are a feature.
    position = {f"{settings.impressions.each}.{POSITION}": FeatureSettings()}
    examples = examples_of(settings.model_copy(update={"features": position}), shape.samples)
    fields = profile(examples)
    clicks = shape.funnel.clicked.fields if shape.funnel else Fields([])
    return draft_features(_with_request(settings, fields, clicks), examples, fields), notes


def _draft_table(sample: TableSample, notes: list[str]) -> Draft:
    settings = sample.settings
    fields = sample.profile()
    if sample.timed:
        settings = _with_request(settings, fields, Fields([]))
    features = draft_features(settings, sample.examples, fields)
    # A table shows no click events, so they are taken to name things as its columns do.
    names = {"id", "time", "time_format", "request_id"} - settings.clicks.model_fields_set
    settings = with_changes(features.settings, [{}, settings.impressions.model_dump(include=names)])
    tree = _tree(settings)
    notes += features.notes
    notes.append(f"The label is {sample.label!r}. A table shows no topics, clicks or delays:")
    notes.append("before you run, name the topics and draft again, with -c and this file.")
    if not sample.timed:
        if "time" not in settings.impressions.model_fields_set:
            del tree["impressions"]["time"]  # `fit` would insist on that column
        notes.append("No column is plainly the time. If one is, draft again with --time.")
    if features.is_empty:
        return Draft(tree, notes, [f"could not work out {_NO_FEATURE}"])
    return Draft(tree, notes, examine_table(settings, sample).problems)


def _with_request(settings: Settings, shown: Fields, clicks: Fields) -> Settings:
    """Return the settings with the request's id, in the impressions and in any clicks."""
    events = settings.impressions
    if events.request_id is None:
        return settings
    is_given = events.request_id in shown
    path = events.request_id if is_given else find_request(shown, events.id_parts[0])
    if not path:
        return settings
    changes = [{"request_id": path}, {}]
    partner: str | None
    if path in events.id_parts:
        partner = settings.clicks.id_parts[events.id_parts.index(path)]
    else:
        requests = shown.get(path, shown.key).distinct
        common = {p: len(f.distinct & requests) for p, f in clicks.items() if f.distinct}
        named = (p for p in common if common[p] and mentions(words(p), Word.REQUEST))
        partner = max(named, key=common.__getitem__, default=None)
    if partner and "request_id" not in settings.clicks.model_fields_set:
        changes[Side.CLICKS]["request_id"] = partner
    return with_changes(settings, changes)


def _tree(settings: Settings) -> dict[str, Any]:
    """Return settings as plain data. Client properties are left out: they may hold secrets."""
    rest = settings.model_dump(mode="json", exclude_defaults=True, exclude=set(CLIENT_SECTIONS))
    tree: dict[str, Any] = {"name": rest.pop("name")}
    if servers := settings.kafka.get("bootstrap.servers"):
        tree["kafka"] = {"bootstrap.servers": servers}
    if url := _public_url(settings):
        tree["schema_registry"] = {"url": url}
    for side in settings.sides:
        shown = _ALWAYS_SHOWN | rest.pop(side.label, {}).keys()
        tree[side.label] = settings.events(side).model_dump(mode="json", include=shown)
    tree["features"] = {name: _short(entry) for name, entry in rest.pop("features").items()}
    return tree | rest


def _short(entry: dict[str, Any]) -> Any:
    """Return an entry of `features` as people write it."""
    if entry.get("kind") == "position":
        return {"kind": "position"} | ({} if entry.get("linear_only") else {"linear_only": False})
    return entry if entry.keys() - {"kind"} else entry.get("kind", "category")


def _public_url(settings: Settings) -> str | None:
    """Return the registry's URL, unless it may hold a secret."""
    url = settings.schema_registry.get("url", "")
    return None if set(url) & set("@?#") else url
