// Posts a body plainly and in chunks, each with and without an expectation.
package main

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
)

func main() {
	for way := 0; way < 4; way++ {
		request, _ := http.NewRequest("POST", os.Args[1], strings.NewReader(os.Args[2]))
		if way&1 != 0 {
			request.ContentLength = -1
		}
		if way&2 != 0 {
			request.Header.Set("Expect", "100-continue")
		}
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			panic(err)
		}
		answer, _ := io.ReadAll(response.Body)
		fmt.Println(string(answer))
	}
}
