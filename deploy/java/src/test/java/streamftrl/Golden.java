package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.*;
import java.util.stream.Stream;
import java.util.zip.InflaterInputStream;

/** The files that releases have stored. See tests/golden/README.md. */
final class Golden {
  record Case(JsonNode event, double prediction) {}

  static final Path FOLDER = Path.of("../../tests/golden");
  /** The files whose predictions are in vectors.jsonl, and under which encoding. */
  private static final Map<String, String> IN_VECTORS = Map.of(
      "weights-1-float32.safetensors", "float32", "weights-1-q2.13.safetensors", "q2.13", "weights-1.log", "float32");

  static List<String> weights(String suffix) throws IOException {
    try (Stream<Path> paths = Files.list(FOLDER)) {
      return paths.map(path -> path.getFileName().toString())
          .filter(name -> name.startsWith("weights-") && name.endsWith(suffix))
          .sorted()
          .toList();
    }
  }

  static List<Case> cases(String name) throws IOException {
    List<Case> cases = new ArrayList<>();
    if (IN_VECTORS.containsKey(name)) {
      for (JsonNode line : lines("vectors.jsonl")) {
        cases.add(new Case(line.required("event"), line.required("prediction").required(IN_VECTORS.get(name)).asDouble()));
      }
    } else {
      for (JsonNode line : lines(name.replaceFirst("\\.\\w+$", ".jsonl"))) {
        cases.add(new Case(line, ((ObjectNode) line).remove("prediction").asDouble()));
      }
    }
    return cases;
  }

  /** A chain that has read all the records of a topic. */
  static Chain chain(String name) throws IOException {
    Chain chain = new Chain();
    for (JsonNode record : lines(name)) {
      try (var value = new InflaterInputStream(new ByteArrayInputStream(record.get(2).binaryValue()))) {
        chain.accept(record.get(1).asText(), value.readAllBytes());
      }
    }
    return chain;
  }

  private static List<JsonNode> lines(String name) throws IOException {
    List<JsonNode> lines = new ArrayList<>();
    for (String line : Files.readAllLines(FOLDER.resolve(name))) lines.add(Json.TEXT.readTree(line));
    return lines;
  }
}
