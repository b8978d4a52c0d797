// Command bench measures roce beside raw UDP, TCP, QUIC, KCP and rxe, which is the software RoCE driver of
// Linux. It checks the ratios between them against targets. It runs on Linux.
//
//	go run -C conformance/bench . [-t 2s] [-n 5] [-cpuprofile DIR] [-svg FILE] [-list] [PATTERN]
//
// A trial is one measurement, normally between two fresh processes on loopback. A round runs every trial
// once, so that a drift in the machine's speed affects all trials alike. A reported figure is the median over
// the rounds. Only ratios within one run mean anything.
//
// The trials use roce at three levels. A stream is its net.Conn, and a Conn is its connection for messages.
// The lowest level is the verbs, which run operations on a queue pair (QP), one end of an RDMA connection.
// There a SEND delivers a message, and a WRITE or a READ accesses the peer's memory directly.
//
// PATTERN is a regular expression for the names of the rows to print; the trials
// that they need are run. The output is Markdown. The exit status is 1 if a
// trial failed or a target was missed.
//
// The rows with loss need root and nft. The row against rxe needs root, ROCE_RXE=1 and the lab of
// conformance/rxe, which runs Linux in an emulator. Without those, the rows are skipped.
package main
