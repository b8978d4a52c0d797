// Command prometheus shows how to export the counters of a device and of a transfer
// server. It runs an echo service and publishes some memory over RDMA, and serves its metrics
// over ordinary HTTP. Copy collector.go and transfer.go into your own program.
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
	"github.com/goroce/roce/transport/transfer"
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
	store, err := publish(dev)
	if err != nil {
		log.Fatal(err)
	}

	log.Printf("echo at %v, scratch at %v, metrics at http://%s/metrics", ln.Addr(), store.Addr(), *metrics)
	server := &http.Server{Addr: *metrics, Handler: metricsHandler(dev, store), ReadHeaderTimeout: 10 * time.Second}
	log.Fatal(server.ListenAndServe())
}

func publish(dev *transport.Device) (*transfer.Server, error) {
	store, err := transfer.Listen(dev, ":7472", transfer.ServerConfig{})
	if err != nil {
		return nil, err
	}
	return store, store.Publish("scratch", make([]byte, 1<<20), transfer.ReadWrite)
}

func metricsHandler(dev *transport.Device, store *transfer.Server) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{dev}, serverCollector{store})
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
