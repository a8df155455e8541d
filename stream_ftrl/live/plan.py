"""All that can refuse a start, checked before the trainer that is running is fenced."""

from contextlib import closing

from stream_ftrl.batches import ALL_TIME, Entry, unnest
from stream_ftrl.config.settings import Settings
from stream_ftrl.feed.topics import TopicFeeds
from stream_ftrl.model.model import Model, check_compatible
from stream_ftrl.store.checkpoints import Checkpoint, Checkpoints
from stream_ftrl.store.log import Log
from stream_ftrl.store.manifests import MANIFEST, decode_manifest
from stream_ftrl.store.owner import foreign_topic, owner_of
from stream_ftrl.training.restoring import Start, load_fork, load_named, saved_settings
from stream_ftrl.weights.log import weights_owner


def preflight(
    settings: Settings, start: Start, feeds: TopicFeeds, checkpoints: Log, weights: Log
) -> Checkpoint | None:
    """Returns the checkpoint that it has read, so that the start need not read it again."""
    found = Checkpoints(checkpoints)
    _check_owners(settings, found, checkpoints, weights)
    Model(settings.model)  # reserves the budget
    source = start.promotes(found.newest)
    own = load_named(settings, source) if source else found.load_newest(quiet=True)
    checkpoint = own or (load_fork(settings, start.fork_from) if start.fork_from else None)
    if checkpoint:
        info, state = checkpoint.manifest.info, unnest("join", checkpoint.state)
        check_compatible(settings.model, saved_settings(info).model)
    if checkpoint and (own or start.time == ALL_TIME.start):
        feed = feeds.resume(info, state, start.accept_gap, quiet=True)
    else:
        feed = feeds.at(ALL_TIME)
    with closing(feed):
        feed.try_reading()
    return checkpoint


def _check_owners(settings: Settings, found: Checkpoints, checkpoints: Log, weights: Log) -> None:
    if (owner := owner_of(checkpoints, _named_in)) not in (None, settings.name):
        raise foreign_topic(settings.topic("checkpoints"), owner or "", settings.name)
    topic, owner = settings.topic("weights"), weights_owner(weights)
    if owner == "":  # from the first release: it is ours if we have been writing it
        written = found.newest and saved_settings(found.newest.info).topic("weights")
        owner = settings.name if topic in (written, f"{settings.name}.weights") else ""
    if owner not in (None, settings.name):
        raise foreign_topic(topic, owner or "", settings.name)


def _named_in(entry: Entry) -> str | None:
    manifest = entry.key.startswith(MANIFEST) and decode_manifest(entry.value or b"")
    return manifest.info.settings["name"] if manifest else None
