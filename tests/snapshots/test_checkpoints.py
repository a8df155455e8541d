import msgspec
import numpy as np
import pytest
import safetensors.numpy

from stream_ftrl.batches import nest
from stream_ftrl.config.base import DAY, HOUR, MINUTE
from stream_ftrl.config.settings import KeepSettings
from stream_ftrl.errors import DamagedError, NewerFormatError, StreamFtrlError
from stream_ftrl.snapshots.checkpoints import Checkpoints, CheckpointWriter
from stream_ftrl.snapshots.log import CHUNK_BYTES
from stream_ftrl.snapshots.manifests import CheckpointInfo, Request
from tests.model.reference import model
from tests.snapshots.memory_log import MemoryLog

RECENT_ONLY = KeepSettings(hourly=0, daily=0)


def writer(log, keep=RECENT_ONLY):
    return CheckpointWriter(log, Checkpoints(log), keep)


def save(saver, tag, now=0, size=2 * CHUNK_BYTES, **info):
    state = {**nest("model", model().state()), "tag": np.full(size + 1, tag, np.uint8)}
    return saver.save(
        state,
        CheckpointInfo(clock=tag, examples=0, features=0, settings={}, inputs=[], **info),
        now,
    )


def three():
    log = MemoryLog()
    saver = writer(log)
    return log, [save(saver, tag) for tag in (1, 2, 3)]


def newest_tag(log):
    return set(Checkpoints(log).load_newest().state["tag"].tolist())


def test_the_chunks_are_a_safetensors_file():
    log, manifests = three()
    data = b"".join(entry.value for entry in log.entries if entry.offset in manifests[1].offsets)
    ours, theirs = Checkpoints(log).load(manifests[1]).state, safetensors.numpy.load(data)
    assert set(ours) == set(theirs)
    assert len(manifests[1].offsets) == 3
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours)


def test_a_restore_reads_little_beyond_its_own_chunks():
    log, manifests = three()
    log.bytes_read = 0
    assert newest_tag(log) == {3}
    assert log.bytes_read < 2 * manifests[-1].size


@pytest.mark.parametrize("compacted", [False, True])
@pytest.mark.parametrize("part", ["chunk", "manifest"])
@pytest.mark.parametrize("harm", ["tombstone", "garbage", "bit flip"])
def test_a_damaged_checkpoint_falls_back_loudly_and_is_replaced(harm, part, compacted, caplog):
    log, manifests = three()
    entry = log.entries[-1] if part == "manifest" else log.entries[-2]
    if harm == "bit flip":
        flipped = entry.value[:-50] + bytes([entry.value[-50] ^ 1]) + entry.value[-49:]
        log.entries[log.entries.index(entry)] = entry._replace(value=flipped)
    else:
        log.append([(entry.key, None if harm == "tombstone" else b"garbage")])
    if compacted:
        log.compact()
    assert newest_tag(log) == {2}
    assert "checkpoint 3 is" in caplog.text
    assert save(writer(log), 4).generation >= manifests[-1].generation
    assert newest_tag(log) == {4}


def test_a_log_whose_checkpoints_are_all_damaged_is_an_error_and_an_empty_one_is_not():
    log, _ = three()
    log.entries = [entry for entry in log.entries if not entry.key.endswith(b"/0")]
    with pytest.raises(DamagedError, match="none can be read"):
        Checkpoints(log).load_newest()
    log.truncate(log.bounds()[1])
    with pytest.raises(DamagedError):
        Checkpoints(log).load_newest()
    assert Checkpoints(MemoryLog()).load_newest() is None


def test_old_generations_and_orphans_go_so_the_log_stays_bounded():
    log = MemoryLog()
    for tag in range(1, 20):
        log.append([(b"chunk/dead%d/%d/0" % (tag, tag), b"of a writer that crashed")])
        save(writer(log), tag)
    log.compact()
    assert [manifest.generation for manifest in Checkpoints(log).manifests()] == [17, 18, 19]
    chunks = {entry.key.split(b"/")[2] for entry in log.entries if entry.key.startswith(b"chunk")}
    assert chunks == {b"16", b"17", b"18", b"19"}, "retired chunks stay for one more interval"
    assert len(log.entries) == 3 + 4 * 3


def test_the_first_of_recent_hours_and_days_stay():
    log = MemoryLog()
    saver = writer(log, KeepSettings(recent=2, hourly=2, daily=2))
    for now in range(0, 2 * DAY + 3 * HOUR, 20 * MINUTE):
        save(saver, 0, now, size=0)
    times = [manifest.written_at / MINUTE for manifest in Checkpoints(log).manifests()]
    assert times == [1440, 2880, 2940, 3000, 3020, 3040]
    with pytest.raises(StreamFtrlError, match=r"generation 5\. These are kept: 73, 145"):
        Checkpoints(log).find(5)


def test_a_model_without_checkpoints_is_told_when_one_comes():
    with pytest.raises(StreamFtrlError, match=r"no checkpoint\. .*checkpoints\.interval"):
        Checkpoints(MemoryLog()).find()


def test_a_request_is_handed_out_until_a_checkpoint_records_it():
    log, _ = three()
    [offset] = log.append([(b"request/a", msgspec.json.encode(Request("freeze")))])
    saver = writer(log)
    found, read_to = saver.requests()
    assert found == {offset: Request("freeze")}
    assert writer(log).requests()[0] == {offset: Request("freeze")}
    save(saver, 4, requests_done=read_to)
    log.bytes_read = 0
    assert saver.requests()[0] == {}
    assert log.bytes_read < 10_000
    assert writer(log).requests()[0] == {}


def test_a_newer_format_is_refused_by_name():
    log, _ = three()
    log.append([(b"manifest/4", b'{"format": 5, "anything": "else"}')])
    with pytest.raises(NewerFormatError, match="a checkpoint in format 5"):
        Checkpoints(log)
