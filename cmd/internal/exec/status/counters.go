package status

// A Counter names a total since a device was opened.
type Counter string

// Counters hold a device's totals. One that is missing is 0.
type Counters map[Counter]uint64

// These are rxe's counters, under its names.
const (
	SentPackets        Counter = "sent_pkts"
	ReceivedPackets    Counter = "rcvd_pkts"
	Duplicates         Counter = "duplicate_request"
	OutOfSequence      Counter = "out_of_seq_request"
	ReceivedRNRNAKs    Counter = "rcvd_rnr_err"
	SentRNRNAKs        Counter = "send_rnr_err"
	ReceivedNAKs       Counter = "rcvd_seq_err"
	deferredACKs       Counter = "ack_deferred" // Linux counts the ACKs that find its completer busy, and we have none
	RetriesExceeded    Counter = "retry_exceeded_err"
	RNRRetriesExceeded Counter = "retry_rnr_exceeded_err"
	Timeouts           Counter = "completer_retry_err"
	SendErrors         Counter = "send_err"
	LinkDowned         Counter = "link_downed"
	Sends              Counter = "rdma_sends"
	Receives           Counter = "rdma_recvs"
)

// OfRxe lists those in rxe's order.
var OfRxe = []Counter{
	SentPackets, ReceivedPackets, Duplicates, OutOfSequence, ReceivedRNRNAKs, SentRNRNAKs, ReceivedNAKs, deferredACKs,
	RetriesExceeded, RNRRetriesExceeded, Timeouts, SendErrors, LinkDowned, Sends, Receives,
}

// These are ours.
const (
	SentBytes         Counter = "sent_bytes"
	ReceivedBytes     Counter = "rcvd_bytes"
	ResentPackets     Counter = "resent_pkts"
	LostToFaults      Counter = "lost_to_faults"
	QPPackets         Counter = "qp_pkts" // sent or received by programs' queue pairs, and so not the device's own
	QueuePairsCreated Counter = "qps_created"
	RegionsRegistered Counter = "regions_registered"
	RequestsPosted    Counter = "requests_posted"
	RequestsFailed    Counter = "requests_failed" // other than flushed
)

// Add adds all of other to c.
func (c Counters) Add(other Counters) {
	for name, n := range other {
		c[name] += n
	}
}
