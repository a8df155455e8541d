package streamftrl;

import static org.junit.jupiter.api.Assertions.*;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.util.Arrays;
import java.util.List;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

/** Each golden file is found by its name, so one that is added is tested too. */
class GoldenTest {
  static List<String> files() throws IOException {
    return Golden.weights(".safetensors");
  }

  static List<String> logs() throws IOException {
    return Golden.weights(".log");
  }

  @ParameterizedTest
  @MethodSource("files")
  void aFileGivesItsPredictions(String name) throws IOException {
    assertPredictions(name, Scorer.load(Golden.FOLDER.resolve(name)));
  }

  @ParameterizedTest
  @MethodSource("logs")
  void aTopicGivesThePredictionsOfItsLastVersion(String name) throws IOException {
    Chain chain = Golden.chain(name);
    assertNull(chain.problem);
    assertPredictions(name, Scorer.of(chain.tip));
  }

  @ParameterizedTest
  @MethodSource("files")
  void aChangeToAnyByteOfTheTensorsIsFound(String name) throws IOException {
    byte[] file = Files.readAllBytes(Golden.FOLDER.resolve(name));
    int body = 8 + ByteBuffer.wrap(file).order(ByteOrder.LITTLE_ENDIAN).getInt();
    for (int at = body; at < file.length; at++) {
      byte[] damaged = file.clone();
      damaged[at] ^= 1;
      assertEquals("the weights' checksum does not match", refusal(damaged), "byte " + at);
    }
  }

  @ParameterizedTest
  @MethodSource("files")
  void aFileThatIsCutShortIsRefused(String name) throws IOException {
    byte[] file = Files.readAllBytes(Golden.FOLDER.resolve(name));
    for (int length : new int[] {0, 7, 100, file.length - 1}) {
      assertEquals("the layout is not that of stream-ftrl's weights", refusal(Arrays.copyOf(file, length)), length + " bytes");
    }
  }

  private static String refusal(byte[] file) {
    return assertThrows(IOException.class, () -> WeightsFile.read(file)).getMessage();
  }

  private static void assertPredictions(String name, Scorer scorer) throws IOException {
    List<Golden.Case> cases = Golden.cases(name);
    assertFalse(cases.isEmpty());
    for (Golden.Case each : cases) {
      assertEquals(each.prediction(), scorer.predict(each.event()), 1e-6, each.event().toString());
      assertEquals(each.prediction(), scorer.rank(each.event()).prediction(0), 1e-6, each.event().toString());
    }
  }
}
