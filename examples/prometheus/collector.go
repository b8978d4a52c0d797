package main

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/goroce/roce/transport"
)

// A collector exports a device's counters. It takes one snapshot for each scrape, which does not hold up
// traffic. To export the counters of single connections, use Conn.Stats.
type collector struct{ dev *transport.Device }

// Describe sends no descriptions, which makes the collector unchecked. The set of metrics is not fixed: the
// metric for drops appears only with the first drop.
func (collector) Describe(chan<- *prometheus.Desc) {}

// Collect sends the metrics of the device and of each of its peers. It is safe for concurrent use.
//
// In the help texts, the BTH is a RoCE packet's first header, and the ICRC is its closing checksum. A NAK is
// a negative acknowledgement, and an RNR (receiver not ready) NAK means that a message found no receive
// buffer. A queue pair is one end of an RDMA connection. Regions and windows are memory registered with the
// device.
func (c collector) Collect(ch chan<- prometheus.Metric) {
	device := prometheus.Labels{"device": c.dev.Addr().String()}
	counter := func(name, help string, value uint64) {
		ch <- prometheus.MustNewConstMetric(prometheus.NewDesc("roce_"+name+"_total", help, nil, device), prometheus.CounterValue, float64(value))
	}
	gauge := func(name, help string, value int) {
		ch <- prometheus.MustNewConstMetric(prometheus.NewDesc("roce_"+name, help, nil, device), prometheus.GaugeValue, float64(value))
	}

	s := c.dev.Stats()
	counter("sent_packets", "Packets sent.", s.PacketsSent)
	counter("sent_bytes", "Bytes sent, from the BTH to the ICRC.", s.BytesSent)
	counter("received_packets", "Packets received.", s.PacketsReceived)
	counter("received_bytes", "Bytes received, from the BTH to the ICRC.", s.BytesReceived)
	counter("retransmitted_packets", "Packets sent again, probes included.", s.Retransmitted)
	counter("probes", "Packets sent early to learn of a loss.", s.Probes)
	counter("timeouts", "Waits for an acknowledgement that timed out.", s.Timeouts)
	counter("sent_naks", "NAKs sent, other than RNR NAKs.", s.NAKsSent)
	counter("received_naks", "NAKs received, other than RNR NAKs.", s.NAKsReceived)
	counter("sent_rnr_naks", "Messages that found no receive here.", s.RNRNAKsSent)
	counter("rnr_waits", "Messages that found no receive at the peer.", s.RNRWaits)
	counter("sent_cnps", "Congestion notifications sent.", s.CNPsSent)
	counter("received_cnps", "Congestion notifications received.", s.CNPsReceived)
	counter("socket_overflows", "Datagrams that the kernel dropped for want of buffer.", s.SocketOverflows)
	counter("queue_drops", "Datagrams that the kernel dropped on their way out.", s.QueueDrops)
	counter("lost_events", "Asynchronous events that nobody read in time.", s.EventsLost)
	gauge("queue_pairs", "Queue pairs that exist.", s.QPs)
	gauge("regions", "Memory regions and windows that exist.", s.Regions)

	drops := prometheus.NewDesc("roce_dropped_packets_total", "Packets dropped or refused.", []string{"reason"}, device)
	for reason, n := range s.Drops {
		ch <- prometheus.MustNewConstMetric(drops, prometheus.CounterValue, float64(n), string(reason))
	}

	for _, p := range c.dev.Peers() {
		labels := prometheus.Labels{"device": device["device"], "peer": p.Addr.String()}
		peerGauge := func(name, help string, value float64) {
			ch <- prometheus.MustNewConstMetric(prometheus.NewDesc("roce_peer_"+name, help, nil, labels), prometheus.GaugeValue, value)
		}
		peerGauge("round_trip_seconds", "The smoothed round trip.", p.RTT.Seconds())
		peerGauge("rate_bytes_per_second", "What the path has lately carried.", p.Rate)
		peerGauge("loss_ratio", "The share of the present queue pairs' packets that were sent again.", p.Loss)
		peerGauge("mtu_bytes", "The lowest path MTU.", float64(p.MTU))
		labels["extensions"] = strings.Join(p.Extensions, ", ")
		peerGauge("queue_pairs", "Queue pairs that are connected to the peer.", float64(p.QPs))
	}
}
