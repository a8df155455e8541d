// Posts a body with fetch and with node:http, plainly, in chunks and with an expectation.
import { once } from "node:events";
import http from "node:http";
import { text } from "node:stream/consumers";

const [url, body] = process.argv.slice(2);
for (const each of [body, new Blob([body]).stream()]) {
  console.log(await (await fetch(url, { method: "POST", body: each, duplex: "half" })).text());
}
for (const length of [{ "content-length": body.length }, {}]) {
  const request = http.request(url, { method: "POST", headers: { expect: "100-continue", ...length } });
  request.on("continue", () => request.end(body));
  console.log(await text((await once(request, "response"))[0]));
}
