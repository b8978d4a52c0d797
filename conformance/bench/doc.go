// Command bench measures roce beside raw UDP, TCP, QUIC, KCP and rxe, and holds
// the ratios to their targets. It runs on Linux.
//
//	go run -C conformance/bench . [-t 2s] [-n 5] [-cpuprofile DIR] [-svg FILE] [-list] [PATTERN]
//
// Each trial is two fresh processes on loopback. A round runs every trial once,
// so that drift falls on all alike, and a figure is the median over the rounds.
// Only ratios within one run mean anything.
//
// PATTERN is a regular expression for the names of the rows to print; the trials
// that they need are run. The output is Markdown. The exit status is 1 if a
// trial failed or a target was missed.
//
// The rows with loss need root and nft. The row against rxe needs root, the lab
// of conformance/rxe and ROCE_RXE=1. Without those they are skipped.
package main
