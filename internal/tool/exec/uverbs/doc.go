// Package uverbs is /dev/infiniband/uverbs0 as the stock rxe provider knows it, on our engine. A
// program writes commands to that file, and maps its queues from it (ring.go).
//
// All in those commands and rings may be wrong or hostile, and the rings may change at any time.
package uverbs
