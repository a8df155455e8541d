import java.io.*;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.function.Supplier;

/** Prints a prediction for each JSON line of standard input: {@code Score FILE | SERVERS TOPIC}. */
public final class Score {
  public static void main(String[] arguments) throws IOException {
    Supplier<Weights> weights = arguments.length == 1 ? load(arguments[0]) : follow(arguments[0], arguments[1]);
    BufferedReader lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line = lines.readLine(); line != null; line = lines.readLine()) {
      System.out.println(weights.get().predict(Features.JSON.readTree(line)));
    }
  }

  private static Supplier<Weights> load(String path) throws IOException {
    Weights weights = new Weights(Files.readAllBytes(Path.of(path)), null);
    return () -> weights;
  }

  private static Supplier<Weights> follow(String servers, String topic) throws IOException {
    Follower follower = new Follower(servers, topic);
    Thread thread = new Thread(() -> {
      try {
        while (true) follower.poll();
      } catch (IOException error) {
        throw new UncheckedIOException(error);
      }
    });
    thread.setDaemon(true);
    thread.start();
    return () -> follower.served;
  }
}
