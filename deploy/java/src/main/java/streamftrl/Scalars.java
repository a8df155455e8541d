package streamftrl;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import com.fasterxml.jackson.core.JsonProcessingException;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.BinaryNode;
import com.fasterxml.jackson.databind.node.BooleanNode;
import com.fasterxml.jackson.databind.node.DecimalNode;
import com.fasterxml.jackson.databind.node.FloatNode;
import com.fasterxml.jackson.databind.node.NullNode;
import com.fasterxml.jackson.databind.node.TextNode;
import java.math.BigDecimal;
import java.math.BigInteger;
import java.util.Base64;
import java.util.HexFormat;
import java.util.Locale;
import java.util.Set;
import java.util.regex.Pattern;

/** Gives a plain value of a schema's type the form that the trainer read. Any other value stays as it is. */
final class Scalars {
  private static final Set<String> NOT_FINITE = Set.of("NaN", "Infinity", "-Infinity");
  private static final Pattern WITH_POINT = Pattern.compile("-?(?:0|[1-9]\\d*+)\\.\\d++(?:[eE][+-]?\\d++)?");
  private static final Pattern UUID_DIGITS = Pattern.compile("[0-9a-fA-F]{32}");
  private static final String URN = "urn:uuid:";
  private static final int LONGEST_DECIMAL = 160; // bytes
  private static final int UUID_BYTES = 16;
  private static final int DURATION_BYTES = 12;

  static JsonNode rewritten(JsonNode value, Type type) {
    return switch (type.kind()) {
      case "null" -> NullNode.getInstance();
      case "enum" -> symbol(value, type);
      case "boolean" -> truth(value);
      case "float" -> value.isNumber() ? FloatNode.valueOf(value.floatValue()) : finite(value);
      case "double" -> finite(value);
      case "base64" -> base64(value);
      case "latin1" -> latin1(value);
      case "decimal" -> decimal(value, type.scale());
      case "uuid" -> uuid(value, type.scale());
      case "duration" -> duration(value);
      case "date", "time", "timestamp", "local-timestamp" -> Times.ofCount(value, type);
      default -> value;
    };
  }

  private static JsonNode symbol(JsonNode value, Type type) {
    String number = isWhole(value) ? Long.toString(value.longValue()) : value.textValue();
    String symbol = type.members().get(number);
    return symbol == null ? value : TextNode.valueOf(symbol);
  }

  private static JsonNode truth(JsonNode value) {
    if (!isWhole(value)) return value;
    long number = value.longValue();
    return number == 0 || number == 1 ? BooleanNode.valueOf(number == 1) : value;
  }

  private static boolean isWhole(JsonNode value) {
    return value.canConvertToLong() && value.canConvertToExactIntegral();
  }

  private static JsonNode finite(JsonNode value) {
    return value.isTextual() && NOT_FINITE.contains(value.textValue()) ? NullNode.getInstance() : value;
  }

  private static JsonNode base64(JsonNode value) {
    if (!value.isTextual()) return value;
    try {
      byte[] bytes = Base64.getDecoder().decode(value.textValue());
      // The decoder also takes text without its padding, or with stray bits at its end.
      boolean isStandard = Base64.getEncoder().encodeToString(bytes).equals(value.textValue());
      return isStandard ? BinaryNode.valueOf(bytes) : value;
    } catch (IllegalArgumentException notBase64) {
      return value;
    }
  }

  private static JsonNode latin1(JsonNode value) {
    byte[] bytes = bytes(value);
    return bytes == null ? value : BinaryNode.valueOf(bytes);
  }

  private static JsonNode decimal(JsonNode value, int scale) {
    if (value.isTextual() && WITH_POINT.matcher(value.textValue()).matches()) return number(value);
    byte[] bytes = bytes(value);
    if (bytes == null) return value;
    if (bytes.length > LONGEST_DECIMAL) return BinaryNode.valueOf(bytes);
    BigInteger digits = bytes.length == 0 ? BigInteger.ZERO : new BigInteger(bytes);
    return DecimalNode.valueOf(new BigDecimal(digits, scale));
  }

  private static JsonNode number(JsonNode text) {
    try {
      return Json.TEXT.readTree(text.textValue());
    } catch (JsonProcessingException | NumberFormatException tooLong) {
      return text;
    }
  }

  private static JsonNode uuid(JsonNode value, int size) {
    byte[] bytes = bytes(value);
    if (bytes == null) return value;
    if (size == UUID_BYTES && bytes.length == UUID_BYTES) return withDashes(HexFormat.of().formatHex(bytes));
    String text = Json.text(value);
    if (text.startsWith(URN)) text = text.substring(URN.length());
    if (text.startsWith("{") && text.endsWith("}")) text = text.substring(1, text.length() - 1);
    String digits = text.replace("-", "");
    return UUID_DIGITS.matcher(digits).matches() ? withDashes(digits.toLowerCase(Locale.ROOT)) : value;
  }

  private static JsonNode withDashes(String digits) {
    StringBuilder uuid = new StringBuilder(digits);
    for (int at = 20; at >= 8; at -= 4) uuid.insert(at, '-');
    return TextNode.valueOf(uuid.toString());
  }

  private static JsonNode duration(JsonNode value) {
    if (value.isTextual() && value.textValue().startsWith("P")) return value;
    byte[] bytes = bytes(value);
    return bytes == null || bytes.length != DURATION_BYTES ? value : Times.ofDuration(bytes);
  }

  /** Raw bytes, or those of Avro's JSON, which has a character for each. Null for any other value. */
  private static byte[] bytes(JsonNode value) {
    if (value instanceof BinaryNode binary) return binary.binaryValue();
    if (!value.isTextual()) return null;
    String text = value.textValue();
    return text.chars().allMatch(character -> character <= 0xFF) ? text.getBytes(ISO_8859_1) : null;
  }
}
