package streamftrl;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.IntNode;
import com.fasterxml.jackson.databind.node.MissingNode;
import com.fasterxml.jackson.databind.node.NullNode;
import com.fasterxml.jackson.databind.node.ObjectNode;

/** Makes an event of each item of a slate, as the trainer does. {@code each} is null in a model without slates. */
record Slates(String each, boolean numbered) {
  static final String POSITION = "$position";
  private static final int MAX_ITEMS = 1000;

  /** An event that is no slate is its own only item. */
  int size(JsonNode event) {
    JsonNode items = items(event);
    if (!items.isArray()) return 1;
    if (items.size() > MAX_ITEMS) throw new BadEventException("the slate has more than " + MAX_ITEMS + " items");
    return items.size();
  }

  JsonNode context(JsonNode event) {
    return items(event).isArray() ? Paths.with(event, each, NullNode.getInstance()) : event;
  }

  /** The event with one element in the array's place. */
  JsonNode item(JsonNode event, int place) {
    JsonNode items = items(event);
    if (!items.isArray()) return event;
    JsonNode element = items.get(place);
    if (numbered && element instanceof ObjectNode object) {
      element = object.objectNode().<ObjectNode>setAll(object).put(POSITION, place);
    }
    // A plain value has no members, so its place goes beside it, under a dotted name.
    if (numbered && !element.isObject()) event = Paths.beside(event, each, "." + POSITION, IntNode.valueOf(place));
    return Paths.with(event, each, element);
  }

  JsonNode onlyItem(JsonNode event) {
    int size = size(event);
    if (size != 1) throw new BadEventException("the event is a slate of " + size + " items: use rank(slate)");
    return item(event, 0);
  }

  private JsonNode items(JsonNode event) {
    return each == null ? MissingNode.getInstance() : Paths.find(event, each);
  }
}
