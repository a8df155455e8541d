package streamftrl;

import com.fasterxml.jackson.core.JsonProcessingException;
import com.fasterxml.jackson.core.json.JsonReadFeature;
import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.json.JsonMapper;
import java.io.*;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.*;

/** Answers each JSON line of standard input with a line: {@code Score [--rank] FILE | SERVERS TOPIC}. */
public final class Score {
  private static final ObjectMapper JSON = JsonMapper.builder()
      .enable(JsonReadFeature.ALLOW_NON_NUMERIC_NUMBERS)
      .enable(DeserializationFeature.USE_BIG_DECIMAL_FOR_FLOATS)
      .build();

  private Score() {}

  public static void main(String[] arguments) {
    List<String> source = new ArrayList<>(List.of(arguments));
    boolean ranks = source.remove("--rank");
    if (source.isEmpty() || source.size() > 2) {
      System.err.println("usage: streamftrl.Score [--rank] FILE | SERVERS TOPIC");
      System.exit(2);
    }
    try (Scorer scorer = source.size() == 1
        ? Scorer.load(Path.of(source.get(0)))
        : Scorer.follow(source.get(1), Map.of("bootstrap.servers", source.get(0)))) {
      BufferedReader lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
      for (String line = lines.readLine(); line != null; line = lines.readLine()) {
        System.out.println(ranks ? rank(scorer, line) : predict(scorer, line));
      }
    } catch (IOException error) {
      System.err.println(error);
      System.exit(1);
    }
  }

  private static double predict(Scorer scorer, String line) {
    try {
      return scorer.predict(line);
    } catch (BadEventException error) {
      System.err.println(error.getMessage());
      return Double.NaN;
    }
  }

  /** A line has a {@code context} and its {@code candidates}, or else is a slate. */
  private static JsonNode rank(Scorer scorer, String line) {
    try {
      JsonNode request = JSON.readTree(line);
      if (!request.has("context") || !request.path("candidates").isArray()) return answer(scorer.rank(request));
      List<JsonNode> candidates = new ArrayList<>();
      request.get("candidates").forEach(candidates::add);
      return answer(scorer.rank(request.get("context"), candidates));
    } catch (JsonProcessingException | BadEventException error) {
      return JSON.createObjectNode().put("error", error.getMessage());
    }
  }

  private static JsonNode answer(Ranking ranking) {
    var answer = JSON.createObjectNode().put("version", ranking.version());
    var predictions = answer.putArray("predictions");
    var reasons = answer.putArray("reasons");
    for (int at = 0; at < ranking.size(); at++) {
      predictions.add(ranking.prediction(at)); // NaN is written as text
      reasons.add(ranking.reason(at));
    }
    return answer;
  }
}
