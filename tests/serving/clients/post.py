"""Posts a body plainly and in chunks, each with and without an expectation."""

import sys
from urllib.request import Request, urlopen

if __name__ == "__main__":
    for body in sys.argv[2].encode(), [sys.argv[2].encode()]:
        for headers in {}, {"Expect": "100-continue"}:
            with urlopen(Request(sys.argv[1], body, headers)) as response:
                print(response.read().decode())
