import os

from stream_ftrl.sources.files import LineSource


def test_a_pipe_gives_every_line_that_has_arrived_without_waiting_for_more():
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as lines, os.fdopen(writing, "wb", buffering=0) as pipe:
        source = LineSource("pipe", lines, eager=True)
        pipe.write(b'{"a":')
        lines.peek()
        pipe.write(b'1}\n{"b":2}\n')
        assert source.read().values.item(0) == b'{"a":1}'
        pipe.write(b'{"c":3}\n')  # a read that went back to the pipe would find this too
        values = source.read().values
        assert (values.size, values.item(0)) == (1, b'{"b":2}')


def test_short_lines_are_all_found(tmp_path):
    (tmp_path / "f").write_bytes(b"{}\n" * 1000 + b"{ }")
    with (tmp_path / "f").open("rb") as lines:
        values = LineSource("f", lines).read().values
    assert list(map(values.item, range(values.size))) == [b"{}"] * 1000 + [b"{ }"]
