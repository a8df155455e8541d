import pytest

from stream_ftrl.errors import SettingsError
from stream_ftrl.tools.outputs import check_outputs


def test_an_output_may_be_no_input_under_any_name_and_must_be_writable(tmp_path):
    source, link, new = (tmp_path / name for name in ("source", "link", "new"))
    source.write_text("precious")
    link.hardlink_to(source)
    for outputs in ([link], [new, new], [tmp_path], [source / "below"], [tmp_path / ("x" * 300)]):
        with pytest.raises(SettingsError, match="cannot write"):
            check_outputs(outputs, [source])
    check_outputs([new], [source])
    assert source.read_text() == "precious"
    assert not new.exists()
