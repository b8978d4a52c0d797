package capture_test

import (
	"log"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/capture"
)

func ExampleCreate() {
	w, err := capture.Create("trace.pcapng")
	if err != nil {
		log.Panic(err)
	}
	defer w.Close()
	dev, err := transport.Open(transport.Config{Addr: "127.0.0.1:0", Tap: w.Record})
	if err != nil {
		log.Panic(err)
	}
	defer dev.Close()
}
