package main

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/goroce/roce/transport/transfer"
)

// A serverCollector exports what clients do with a transfer server. Each name is a label, so leave those out
// if the server has very many.
type serverCollector struct{ server *transfer.Server }

// Describe sends no descriptions, since names and clients come and go.
func (serverCollector) Describe(chan<- *prometheus.Desc) {}

// Collect sends the server's totals, and the same for each name and client. It is safe for concurrent use.
func (c serverCollector) Collect(ch chan<- prometheus.Metric) {
	send := func(prefix string, labels prometheus.Labels, u transfer.Usage) {
		labels["server"] = c.server.Addr().String()
		metric := func(name, help string, kind prometheus.ValueType, value float64) {
			ch <- prometheus.MustNewConstMetric(prometheus.NewDesc(prefix+name, help, nil, labels), kind, value)
		}
		metric("read_bytes_total", "Bytes that clients have read.", prometheus.CounterValue, float64(u.BytesRead))
		metric("written_bytes_total", "Bytes that clients have written.", prometheus.CounterValue, float64(u.BytesWritten))
		metric("opened_segments_total", "Segments that clients have opened.", prometheus.CounterValue, float64(u.Opened))
		metric("open_segments", "Segments that are open now.", prometheus.GaugeValue, float64(u.Open))
	}
	stats := c.server.Stats()
	send("roce_transfer_", prometheus.Labels{}, stats.Total)
	for name, u := range stats.Names {
		quoted := strconv.Quote(name) // a name is any bytes, and a label must be UTF-8
		send("roce_transfer_name_", prometheus.Labels{"name": quoted[1 : len(quoted)-1]}, u)
	}
	for addr, u := range stats.Clients {
		send("roce_transfer_client_", prometheus.Labels{"client": addr.String()}, u)
	}
}
