import pytest

from stream_ftrl.errors import SettingsError
from stream_ftrl.sources.files import expand


def test_a_folder_without_data_is_not_called_missing(tmp_path):
    (tmp_path / "_SUCCESS").touch()
    with pytest.raises(SettingsError, match="the folder holds no data files"):
        expand([tmp_path])
    with pytest.raises(SettingsError, match="No such file"):
        expand([tmp_path / "none"])
