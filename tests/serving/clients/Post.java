import java.io.ByteArrayInputStream;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;
import java.util.List;

/** Posts a body plainly and in chunks, each with and without an expectation. */
public class Post {
    public static void main(String[] args) throws Exception {
        var client = HttpClient.newHttpClient();
        var whole = BodyPublishers.ofString(args[1]);
        var chunked = BodyPublishers.ofInputStream(() -> new ByteArrayInputStream(args[1].getBytes()));
        for (var body : List.of(whole, chunked)) {
            for (boolean expects : List.of(false, true)) {
                var request = HttpRequest.newBuilder(URI.create(args[0])).expectContinue(expects).POST(body);
                System.out.println(client.send(request.build(), BodyHandlers.ofString()).body());
            }
        }
    }
}
