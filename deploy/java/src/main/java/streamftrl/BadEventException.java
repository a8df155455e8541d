package streamftrl;

/** An event cannot be scored. The message says why. */
public final class BadEventException extends IllegalArgumentException {
  private static final long serialVersionUID = 1;

  BadEventException(String reason) {
    super(reason);
  }

  BadEventException(String reason, Exception cause) {
    super(reason, cause);
  }
}
