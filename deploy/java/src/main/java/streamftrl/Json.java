package streamftrl;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.JsonGenerator;
import com.fasterxml.jackson.core.StreamReadConstraints;
import com.fasterxml.jackson.core.io.NumberOutput;
import com.fasterxml.jackson.core.json.JsonReadFeature;
import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.JsonSerializer;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.SerializerProvider;
import com.fasterxml.jackson.databind.module.SimpleModule;
import com.fasterxml.jackson.databind.node.BinaryNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import com.fasterxml.jackson.databind.node.TextNode;
import java.io.IOException;
import java.math.BigDecimal;
import java.math.MathContext;
import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.Base64;
import java.util.Map;

/** Events as JSON trees. A caller's tree is never changed. */
final class Json {
  private static final int MAX_DEPTH = 64, MAX_EXPONENT = 400;
  private static final String NO_OBJECT = "the event is not one JSON object";
  private static final ObjectMapper VALUES = new ObjectMapper()
      .registerModule(new SimpleModule().addSerializer(ByteBuffer.class, new RemainingBytes()));
  static final ObjectMapper TEXT = new ObjectMapper(JsonFactory.builder()
      .enable(JsonReadFeature.ALLOW_NON_NUMERIC_NUMBERS)
      .streamReadConstraints(StreamReadConstraints.builder().maxNestingDepth(MAX_DEPTH).build())
      .build())
      .enable(DeserializationFeature.USE_BIG_DECIMAL_FOR_FLOATS) // a double would lose a category's digits
      .enable(DeserializationFeature.FAIL_ON_TRAILING_TOKENS);

  /** Reads a {@code String} or a {@code byte[]} as JSON, and takes any other value as it is. */
  static JsonNode tree(Object event) {
    try {
      if (event instanceof JsonNode node) return node;
      if (event instanceof String text) return TEXT.readTree(text);
      if (event instanceof byte[] bytes) return TEXT.readTree(bytes);
      return VALUES.valueToTree(event);
    } catch (IOException | IllegalArgumentException error) {
      throw new BadEventException(NO_OBJECT, error);
    }
  }

  /** As {@code tree}, but a {@code String} that does not begin as an object is a slate's plain item. */
  static JsonNode item(Object item) {
    if (item instanceof String text && !text.stripLeading().startsWith("{")) return TextNode.valueOf(text);
    return tree(item);
  }

  static ObjectNode object(JsonNode tree) {
    if (tree instanceof ObjectNode object) return object;
    throw new BadEventException(NO_OBJECT);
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

  /** The members of {@code whole} that {@code part} lacks, at any depth of objects. */
  static ObjectNode beyond(JsonNode whole, JsonNode part) {
    ObjectNode rest = TEXT.createObjectNode();
    whole.forEachEntry((name, value) -> {
      if (!part.has(name)) rest.set(name, value);
      else if (value.isObject()) rest.set(name, beyond(value, part.get(name)));
    });
    return rest;
  }

  static boolean isAbsent(JsonNode value) {
    return value.isMissingNode() || value.isNull()
        || (value.isDouble() || value.isFloat()) && !Double.isFinite(value.doubleValue());
  }

  static boolean isText(JsonNode value) {
    return value.isTextual() || value.isBinary();
  }

  /** Raw bytes are text if they are UTF-8, and else their base64. */
  static String text(JsonNode value) {
    if (!(value instanceof BinaryNode binary)) return value.asText();
    byte[] bytes = binary.binaryValue();
    String text = new String(bytes, UTF_8);
    boolean isUtf8 = Arrays.equals(text.getBytes(UTF_8), bytes);
    return isUtf8 ? text : Base64.getEncoder().encodeToString(bytes);
  }

  /** Text as it is, and a number as its shortest plain decimal. */
  static String spelling(JsonNode value) {
    if (!value.isFloatingPointNumber()) return text(value);
    BigDecimal number = value.isBigDecimal() ? value.decimalValue() : shortest(value);
    // Spelling out 1e999999999 would take a gigabyte.
    if (Math.abs((long) number.scale()) > MAX_EXPONENT) throw new BadEventException("a number is too long to spell");
    return number.stripTrailingZeros().toPlainString();
  }

  /** The shortest decimal that reads back as this float or double. Java 17's own is at times longer. */
  private static BigDecimal shortest(JsonNode value) {
    boolean isFloat = value.isFloat();
    String digits = isFloat ? NumberOutput.toString(value.floatValue(), true) : NumberOutput.toString(value.doubleValue(), true);
    BigDecimal number = new BigDecimal(digits);
    if (number.precision() != 2) return number;
    // Jackson writes two digits even where one would do, as in 1.4E-45.
    BigDecimal oneDigit = new BigDecimal(value.doubleValue()).round(new MathContext(1));
    boolean readsBack = isFloat ? oneDigit.floatValue() == value.floatValue() : oneDigit.doubleValue() == value.doubleValue();
    return readsBack ? oneDigit : number;
  }

  /** Jackson's own serializer cannot put a direct or read-only buffer in a tree. */
  private static final class RemainingBytes extends JsonSerializer<ByteBuffer> {
    @Override
    public void serialize(ByteBuffer buffer, JsonGenerator out, SerializerProvider provider) throws IOException {
      byte[] bytes = new byte[buffer.remaining()];
      buffer.duplicate().get(bytes);
      out.writeBinary(bytes);
    }
  }
}
