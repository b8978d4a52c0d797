// Package uverbs emulates a file such as /dev/infiniband/uverbs0, through which libibverbs controls an RDMA device.
// It behaves as the stock provider (user-space driver) for Linux's rxe device expects, but the work is done
// by this library's engine. Package abi explains the RDMA terms.
//
// A program writes commands, called verbs, to the file. It also maps its queues from the file, as rings in
// shared memory (ring.go). The program posts a work request by adding it to a ring. After posting sends, it
// writes a command called the doorbell, which tells us to look at the ring.
//
// The engine advances a queue pair in steps, of which only one runs at a time for each queue pair. A step
// calls back into this package through [qp.Rings], to take receives and to deliver completions.
//
// A queue pair's states are RESET, INIT, RTR (ready to receive), RTS (ready to send), SQD (send queue
// drained), SQE (send queue error) and ERR. In ERR, its work requests are flushed: they complete with an
// error.
//
// Anything in the commands and rings may be wrong or hostile, and the program may change the rings at any
// time.
package uverbs
