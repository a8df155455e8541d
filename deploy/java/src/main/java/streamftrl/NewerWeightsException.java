package streamftrl;

import java.io.IOException;

/** The weights are sound, but only a later release can score with them. */
final class NewerWeightsException extends IOException {
  private static final long serialVersionUID = 1;

  NewerWeightsException(String reason) {
    super(reason);
  }
}
