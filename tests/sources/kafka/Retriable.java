import org.apache.kafka.common.errors.RetriableException;
import org.apache.kafka.common.protocol.Errors;

/** Prints the errors that Kafka itself calls worth another try. */
class Retriable {
  public static void main(String[] arguments) {
    for (Errors error : Errors.values()) {
      if (error.exception() instanceof RetriableException) {
        System.out.println(error.code() + " " + error.name());
      }
    }
  }
}
