// Package deadpeer tests how connections learn that their peer has gone, with real processes and
// the kernel's own ICMP errors. The tests allow far more time than the targets, and log what they
// have taken:
//
//	go test -v ./conformance/deadpeer
package deadpeer
