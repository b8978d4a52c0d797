// Package qp is the verbs level: queue pairs, completion queues, shared receive
// queues and work requests, with libibverbs' meanings and numbers. A
// transport.Device makes the objects.
//
// [QP.Connect] takes a new queue pair to a peer's [Endpoint]. [QP.PostSend] and
// [QP.PostRecv] queue work, and a [CQ] reports how it ended. [QP.Do] posts and
// waits in one call. The memory that a request names belongs to the engine from
// the post to the completion; see [SendWR].
//
// In every config a zero value means a good default. Where zero is also a real
// value the field is a pointer, and nil means the default:
//
//	qp.Attr{Retries: new(0)}
//
// Everything here is safe for concurrent use.
package qp
