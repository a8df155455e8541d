package streamftrl;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.*;

import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.IOException;
import java.util.Map;
import java.util.zip.CRC32;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

class ChainTest {
  private final Chain chain = new Chain();
  private long lastChecksum;

  @BeforeEach
  void publishAFullVersion() throws IOException {
    publish(new FileBuilder(1, null).linear(Map.of("a", 1f, "b", 1f, "c", 1f)).corrections(Map.of("a", 0.5f, "b", 0.5f, "c", 0.5f)));
  }

  @Test
  void aDeltaReplacesAddsAndRemovesCorrections() throws IOException {
    publish(new FileBuilder(2, 1).corrections(Map.of("a", 0.25f, "b", 0f, "d", -1f)));
    assertLogit(1.25, "a");
    assertLogit(1, "b");
    assertLogit(1.5, "c");
    assertLogit(-1, "d");
  }

  @Test
  void aDeltaWithoutCorrectionsKeepsThoseOfItsParent() throws IOException {
    publish(new FileBuilder(2, 1).linear(Map.of("a", 2f, "b", 0f)));
    assertLogit(2.5, "a");
    assertLogit(0.5, "b");
  }

  @Test
  void aFullVersionWithoutCorrectionsHasNone() throws IOException {
    publish(new FileBuilder(2, null).linear(Map.of("a", 1f)));
    assertLogit(1, "a");
  }

  @Test
  void anUnknownRequirementStaysTheReasonUntilAVersionCanBeRead() throws IOException {
    publish(new FileBuilder(2, null).requires("telepathy"));
    publish(new FileBuilder(3, 2));
    assertEquals(1, chain.tip.version());
    assertTrue(chain.tooNew);
    assertTrue(chain.problem.contains("need \"telepathy\""), chain.problem);

    publish(new FileBuilder(4, null));
    assertEquals(4, chain.tip.version());
    assertFalse(chain.tooNew);
    assertNull(chain.problem);
  }

  @Test
  void aDamagedChunkLeavesTheLastVersion() throws IOException {
    FileBuilder file = new FileBuilder(2, 1).linear(Map.of("a", 2f));
    byte[] damaged = file.build();
    damaged[damaged.length - 1] ^= 1;
    publish(file, damaged);
    assertEquals("version/2 cannot be read: its checksum is wrong", chain.problem);
    assertFalse(chain.tooNew);
    assertLogit(1.5, "a");
  }

  private void publish(FileBuilder file) {
    publish(file, file.build());
  }

  private void publish(FileBuilder file, byte[] chunk) {
    CRC32 checksum = new CRC32();
    checksum.update(file.build());
    ObjectNode manifest = file.header.deepCopy().retain("format", "version", "parent");
    manifest.put("chunks", 1).put("crc32", checksum.getValue()).put("parent_crc32", lastChecksum);
    chain.accept("chunk/" + manifest.get("version") + "/0", chunk);
    chain.accept("version/" + manifest.get("version"), manifest.toString().getBytes(UTF_8));
    lastChecksum = checksum.getValue();
  }

  private void assertLogit(double logit, String site) {
    assertEquals(1 / (1 + Math.exp(-logit)), Scorer.of(chain.tip).predict(Map.of("site", site)), 1e-12, site);
  }
}
