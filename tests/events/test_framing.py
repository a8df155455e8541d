import pytest

from stream_ftrl.config.settings import Settings
from stream_ftrl.events.explaining import explain_parse_error
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.parse_errors import ParseError


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (b"\3\0" + b"\n" * 16, "looks like AWS Glue's"),
        (b"\0" + (300).to_bytes(8), "looks like Apicurio's"),
        (b"\0" + (300).to_bytes(4), "set `format`"),
    ],
)
def test_a_registrys_framing_is_named_on_a_json_topic(frame, cause):
    spec = FeatureSpec.of(Settings(name="m", features={"*": "category"}))
    assert cause in explain_parse_error(ParseError.NOT_JSON, frame + b"\2a", spec)
