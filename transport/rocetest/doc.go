// Package rocetest runs RDMA code on an in-memory network, with no NIC, kernel module, socket or
// privilege. The devices are those of package [transport], which explains the terms of RDMA, and
// they exchange real packets.
//
//	a, b := rocetest.Pair(t)
//
// gives two connected ends, each of which is a queue pair (an RDMA endpoint) with a buffer.
// [NewNetwork] gives any number of hosts, links that lose and delay packets, and rules for single
// packets; [Host.FailNext] makes a request fail. Everything is cleaned up with the test, and a test
// that fails logs its seed and its last packets.
//
// Inside [testing/synctest.Test] the network and the devices run on virtual time, so time-outs cost
// nothing. Make the network inside the bubble, with the bubble's t.
//
// Everything here is safe for concurrent use. A mistake in setting up ends the test with t.Fatal,
// so make such calls from the test's goroutine.
package rocetest
