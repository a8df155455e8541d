package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import java.util.IdentityHashMap;
import java.util.Map;

/** Dot products for the events of one call. An array of the context is read once. See docs/formats.md. */
final class Vectors {
  private final Map<JsonNode, float[]> shared = new IdentityHashMap<>();
  private boolean sharing = true;

  /** The arrays that have been read so far are the context's. Later ones are not kept. */
  void endContext() {
    sharing = false;
  }

  float[] read(String name, JsonNode array) {
    float[] vector = shared.get(array);
    if (vector != null) return vector;
    if (!array.isArray()) throw Features.misfit(name);
    vector = new float[array.size()];
    for (int at = 0; at < vector.length; at++) {
      JsonNode element = array.get(at);
      if (element.isContainerNode()) throw Features.misfit(name);
      vector[at] = Json.isAbsent(element) ? Float.NaN : (float) Features.parse(name, element);
    }
    if (sharing) shared.put(array, vector);
    return vector;
  }

  /** NaN if there is no number. Products of floats are exact as doubles, and are summed in order. */
  static double dot(String name, float[] left, float[] right) {
    if (left == null || right == null) return Double.NaN;
    if (left.length != right.length) {
      throw new BadEventException("the arrays of " + name + " differ in length: " + left.length + " and " + right.length);
    }
    double sum = 0;
    for (int at = 0; at < left.length; at++) sum += (double) left[at] * right[at];
    return sum;
  }
}
