import pytest

from stream_ftrl import StreamFtrlError
from stream_ftrl.snapshots.weights.file import Header, Version
from stream_ftrl.snapshots.weights.log import TrafficProfile, WeightsReader
from stream_ftrl.snapshots.weights.writer import WeightsWriter
from tests.golden import SETTINGS, golden_log


class Topic:
    """Starts with a chain of format 1, in which version 2 is served."""

    def __init__(self):
        self.log = golden_log("weights-1.log")
        self.writer, self.reader = WeightsWriter(self.log, 0, "golden"), WeightsReader(self.log)
        self.weights = self.reader.poll().version.weights

    def publish(self, delta=None):
        header = Header.of(SETTINGS, self.writer.next_version, None, 0, 2**41)
        return self.writer.write(Version(header, self.weights), TrafficProfile(), delta).manifest

    def publish_from_a_later_release(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Header, "_requires", lambda *_: ["novel"])
            self.publish()


def test_a_writer_does_not_extend_a_chain_of_an_old_format():
    topic = Topic()
    manifest = topic.publish(topic.weights.changes_since(topic.weights))
    assert manifest.format == 3
    assert manifest.parent is None
    assert topic.reader.poll().manifest == manifest


def test_a_reader_names_what_it_cannot_compute_once_and_keeps_its_version():
    topic = Topic()
    topic.publish_from_a_later_release()
    for reader in (topic.reader, WeightsReader(topic.log)):
        with pytest.raises(StreamFtrlError, match='need "novel"'):
            reader.poll()
    read = topic.log.bytes_read
    assert topic.reader.poll().manifest.version == 2
    assert topic.log.bytes_read == read
    manifest = topic.publish()
    assert topic.reader.poll().manifest == manifest


def test_a_reader_passes_over_such_a_version_if_a_later_one_will_do():
    topic = Topic()
    topic.publish_from_a_later_release()
    manifest = topic.publish()
    assert topic.reader.poll().manifest == manifest
