package streamftrl;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static org.junit.jupiter.api.Assertions.*;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

class WeightsFileTest {
  @TempDir Path folder;

  @ParameterizedTest
  @CsvSource({"plain, 1", "both, 2.5", "corrected, -0.25", "neither, 0"})
  void aCorrectionIsAddedToTheLinearWeight(String site, double logit) throws IOException {
    FileBuilder file = new FileBuilder(1, null)
        .linear(Map.of("plain", 1f, "both", 2f))
        .corrections(Map.of("both", 0.5f, "corrected", -0.25f));
    assertEquals(1 / (1 + Math.exp(-logit)), load(file.build()).predict(Map.of("site", site)), 1e-12);
  }

  @Test
  void aWeightAndItsCorrectionAreAddedAsFloats() throws IOException {
    FileBuilder file = new FileBuilder(1, null).linear(Map.of("a", 1f, "b", 1f)).corrections(Map.of("a", 1e-8f));
    Scorer scorer = load(file.build());
    assertEquals(scorer.predict(Map.of("site", "b")), scorer.predict(Map.of("site", "a")));
  }

  @Test
  void whatIsUnknownAndNotRequiredIsIgnored() throws IOException {
    FileBuilder file = new FileBuilder(1, null).linear(Map.of("a", 1f)).tensor("doubts", "later");
    file.header.put("note", 1).withObject("/spec").put("note", 1).withObject("/fields/site").put("note", 1);
    assertEquals(1 / (1 + Math.exp(-1)), load(file.build()).predict(Map.of("site", "a")), 1e-12);
  }

  @ParameterizedTest
  @CsvSource({"later, LATER", "doubts, doubtz", "site, sitz", "category, categorz"})
  void theChecksumCoversUnknownTensorsAndNamesAndTheHeader(String sound, String damaged) throws IOException {
    String file = new String(new FileBuilder(1, null).tensor("doubts", "later").build(), ISO_8859_1);
    assertEquals("the weights' checksum does not match", refusal(file.replace(sound, damaged).getBytes(ISO_8859_1)));
  }

  @Test
  void anUnknownRequirementIsRefusedByName() throws IOException {
    assertEquals(
        "these weights need \"telepathy\", which this release cannot compute. Upgrade the scorer.",
        refusal(new FileBuilder(1, null).requires("telepathy").build()));
  }

  @Test
  void aNewerFormatIsRefusedByNumber() throws IOException {
    FileBuilder file = new FileBuilder(1, null);
    file.header.put("format", 4);
    assertEquals("the weights have format 4, and this scorer reads up to 3: upgrade it", refusal(file.build()));
  }

  @Test
  void aDeltaCannotBeLoaded() throws IOException {
    assertTrue(refusal(new FileBuilder(2, 1).build()).contains("holds a delta"));
  }

  private Scorer load(byte[] file) throws IOException {
    return Scorer.load(Files.write(folder.resolve("weights"), file));
  }

  private String refusal(byte[] file) {
    return assertThrows(IOException.class, () -> load(file)).getMessage();
  }
}
