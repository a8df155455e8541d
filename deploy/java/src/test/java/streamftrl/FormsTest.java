package streamftrl;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.*;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

/** Java's own values, and the ends of each type's range. tests/serving/test_forms.py has the libraries' forms. */
class FormsTest {
  private static final double KNOWN = 1 / (1 + Math.exp(-1));

  @ParameterizedTest
  @CsvSource({
    ", 0, 4bc3b66c6e, Köln",
    ", 0, fffe, //4=",
    ", 0, eda080, 7aCA",
    "base64, 0, 626d563363773d3d, bmV3cw==",
    "latin1, 0, c3a9, é",
    "decimal, 2, 312e35, 32230.93",
    "uuid, 16, 0f8fad5bd9cb469fa16570867728950e, 0f8fad5b-d9cb-469f-a165-70867728950e",
    "duration, 0, 500000000100000001000000, P2401DT0.001S",
    "duration, 0, ffffffff0000000000000000, /////wAAAAAAAAAA",
  })
  void rawBytesAreNotDecodedAgain(String kind, int scale, String hex, String learnt) throws IOException {
    Scorer scorer = knowing(learnt, kind, scale);
    byte[] bytes = HexFormat.of().parseHex(hex);
    ByteBuffer direct = ByteBuffer.allocateDirect(bytes.length + 1).put((byte) 7).put(bytes).position(1);
    for (Object value : List.of(bytes, ByteBuffer.wrap(bytes), direct, direct)) {
      assertEquals(KNOWN, scorer.predict(Map.of("site", value)), 1e-12);
    }
  }

  @ParameterizedTest
  @CsvSource(delimiter = '|', textBlock = """
      base64          | 0  | "bmV3cw"               | bmV3cw
      base64          | 0  | "bmV3cx=="             | bmV3cx==
      latin1          | 0  | "€"                    | €
      boolean         | 0  | 2                      | 2
      float           | 0  | 0.10000000149011612    | 0.1
      float           | 0  | 1.401298464324817e-45  | 0.000000000000000000000000000000000000000000001
      decimal         | 2  | "12.50"                | 12.5
      decimal         | 2  | ""                     | 0
      uuid            | 0  | "sixteen letters."     | sixteen letters.
      date            | 0  | -719162                | 0001-01-01
      date            | 0  | 2932897                | 2932897
      time            | 3  | 86400000               | 86400000
      time            | 6  | -1                     | -1
      timestamp       | 3  | -1                     | 1969-12-31T23:59:59.999000Z
      timestamp       | 3  | 253402300800000        | 253402300800000
      timestamp       | 6  | 1.5                    | 1.5
      local-timestamp | 6  | 60000000               | 1970-01-01T00:01:00
      """)
  void aValueIsRewrittenOnlyIfItsTypeSaysSo(String kind, int scale, String json, String learnt) throws IOException {
    assertEquals(KNOWN, knowing(learnt, kind, scale).predict("{\"site\": " + json + "}"), 1e-12);
  }

  @Test
  void aDoubleIsItsShortestDecimal() throws IOException {
    assertEquals(KNOWN, knowing("200000000000000000000000", null, 0).predict(Map.of("site", 2e23)), 1e-12);
  }

  @Test
  void textThatIsNoObjectIsAPlainItem() throws IOException {
    FileBuilder file = new FileBuilder(1, null).linear(Map.of("1.50", 1f));
    file.header.withObject("/spec").put("each", "site");
    String wrapped = "{\"site\": \"1.50\"}";
    Ranking ranking = scorer(file).rank(Map.of(), List.of("1.50", wrapped, wrapped.getBytes(UTF_8), 1.5));
    for (int at = 0; at < 3; at++) assertEquals(KNOWN, ranking.prediction(at), 1e-12);
    assertEquals(0.5, ranking.prediction(3));
  }

  /** A model with a weight for one value of {@code site}. Without a kind, it has no schema. */
  private static Scorer knowing(String site, String kind, int scale) throws IOException {
    FileBuilder file = new FileBuilder(1, null).linear(Map.of(site, 1f));
    if (kind == null) return scorer(file);
    var schema = file.requires("schema").header.putObject("schema");
    schema.putObject(Type.ROOT).put("kind", "record").putObject("members").put("site", "own");
    schema.putObject("own").put("kind", kind).put("scale", scale);
    return scorer(file);
  }

  private static Scorer scorer(FileBuilder file) throws IOException {
    return Scorer.of(Weights.of(WeightsFile.read(file.build())));
  }
}
