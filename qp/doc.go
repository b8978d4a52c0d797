// Package qp provides the verbs, which are the standard low-level API of remote direct memory
// access (RDMA): queue pairs, completion queues, shared receive queues and work requests. Their
// meanings and numbers are those of libibverbs, the C library for the verbs. A transport.Device
// makes the objects.
//
// [QP.Connect] connects a new queue pair to a peer's [Endpoint]. [QP.PostSend] and [QP.PostRecv]
// queue work, and a [CQ] reports how it ended. [QP.Do] posts and waits in one call. The memory that
// a request names belongs to the engine from the post to the completion; see [SendWR].
//
// In every config a zero value means a good default. Where zero is also a real value the field is a
// pointer, and nil means the default:
//
//	qp.Attr{Retries: new(0)}
//
// Everything here is safe for concurrent use.
//
// # Terms
//
//   - A queue pair (QP) is an endpoint, much like a socket, with a send queue and a receive queue.
//     Its [Type] is a reliable connection (RC), an unreliable connection (UC) or unreliable
//     datagrams (UD). Its [State] goes from RESET through INIT and RTR to RTS, and to ERR on a
//     failure.
//   - To post a work request is to add it to one of the queues. The engine is the code that carries
//     it out, as a NIC would. A completion in a completion queue (CQ) then tells how it ended.
//   - A request names its local memory in a scatter/gather list (SGL), each entry (SGE) of which is
//     an [mr.Span].
//   - A SEND delivers data into a receive, which is a buffer that the peer has posted. A WRITE, a
//     READ or an atomic operation accesses a region of the peer's memory (see package [mr]) without
//     the peer's program taking part.
//   - An immediate is a 32-bit value that comes with a SEND or WRITE. It uses up a receive, and
//     appears in that receive's completion.
//   - A request is flushed when it ends with the status [Flushed], as all outstanding requests do
//     when their queue pair fails. That is unrelated to the opcode [Flush], which makes earlier
//     WRITEs visible or durable.
package qp
