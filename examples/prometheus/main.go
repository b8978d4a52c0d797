// Command prometheus shows how to export a device's counters. It runs an echo
// service over RDMA, and serves its metrics over ordinary HTTP. Copy collector.go
// into your own program.
package main

import (
	"flag"
	"io"
	"log"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream"
)

func main() {
	bind := flag.String("bind", "127.0.0.1:0", "the device's `IP[:UDPPORT]`")
	metrics := flag.String("metrics", "127.0.0.1:2112", "the TCP `address` for /metrics")
	flag.Parse()

	dev, err := transport.Open(transport.Config{Addr: *bind})
	if err != nil {
		log.Fatal(err)
	}
	ln, err := stream.Listen(dev, ":7471")
	if err != nil {
		log.Fatal(err)
	}
	go echo(ln)

	log.Printf("echo at %v, metrics at http://%s/metrics", ln.Addr(), *metrics)
	server := &http.Server{Addr: *metrics, Handler: metricsHandler(dev), ReadHeaderTimeout: 10 * time.Second}
	log.Fatal(server.ListenAndServe())
}

func metricsHandler(dev *transport.Device) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{dev})
	mux := http.NewServeMux()
	mux.Handle("/metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	return mux
}

func echo(ln net.Listener) {
	for {
		conn, err := ln.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			if _, err := io.Copy(conn, conn); err != nil {
				log.Print(err)
			}
		}()
	}
}
