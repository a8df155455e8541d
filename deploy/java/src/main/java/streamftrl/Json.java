package streamftrl;

import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.StreamReadConstraints;
import com.fasterxml.jackson.core.json.JsonReadFeature;
import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.IOException;
import java.math.BigDecimal;
import java.util.Map;

/** Events as JSON trees. A caller's tree is never changed. */
final class Json {
  private static final int MAX_DEPTH = 64, MAX_EXPONENT = 400;
  private static final ObjectMapper VALUES = new ObjectMapper();
  static final ObjectMapper TEXT = new ObjectMapper(JsonFactory.builder()
      .enable(JsonReadFeature.ALLOW_NON_NUMERIC_NUMBERS)
      .streamReadConstraints(StreamReadConstraints.builder().maxNestingDepth(MAX_DEPTH).build())
      .build())
      .enable(DeserializationFeature.USE_BIG_DECIMAL_FOR_FLOATS) // a double would lose a category's digits
      .enable(DeserializationFeature.FAIL_ON_TRAILING_TOKENS);

  static ObjectNode object(Object event) {
    try {
      JsonNode tree = event instanceof JsonNode node ? node
          : event instanceof String text ? TEXT.readTree(text)
          : event instanceof byte[] bytes ? TEXT.readTree(bytes)
          : VALUES.valueToTree(event);
      if (tree instanceof ObjectNode object) return object;
    } catch (IOException | IllegalArgumentException error) {
      throw new BadEventException("the event is not one JSON object", error);
    }
    throw new BadEventException("the event is not one JSON object");
  }

  /** A member of {@code over} replaces that of {@code under}, unless both are objects. */
  static ObjectNode merged(ObjectNode under, ObjectNode over) {
    ObjectNode merged = under.objectNode().setAll(under);
    for (Map.Entry<String, JsonNode> member : over.properties()) {
      JsonNode value = member.getValue();
      if (value instanceof ObjectNode above && under.get(member.getKey()) instanceof ObjectNode below) {
        value = merged(below, above);
      }
      merged.set(member.getKey(), value);
    }
    return merged;
  }

  static boolean isAbsent(JsonNode value) {
    return value.isMissingNode() || value.isNull()
        || (value.isDouble() || value.isFloat()) && !Double.isFinite(value.doubleValue());
  }

  /** Text as it is, and a number as its shortest plain decimal. */
  static String spelling(JsonNode value) {
    if (!value.isFloatingPointNumber()) return value.asText();
    BigDecimal number = value.isFloat() ? new BigDecimal(value.asText()) : value.decimalValue();
    // Spelling out 1e999999999 would take a gigabyte.
    if (Math.abs((long) number.scale()) > MAX_EXPONENT) throw new BadEventException("a number is too long to spell");
    return number.stripTrailingZeros().toPlainString();
  }
}
