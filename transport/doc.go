// Package transport opens RDMA devices made of UDP sockets, and connects them. Remote direct memory
// access (RDMA) lets a program send messages, and also read and write memory that a peer has
// exposed. The package needs no kernel module, cgo or privilege. It speaks RoCEv2, the standard for
// RDMA over UDP, as Linux's software driver rdma_rxe ("rxe") does.
//
// [Open] returns a [Device], which serves four interfaces:
//
//   - Package [github.com/goroce/roce/transport/transfer] reads and writes named memory and files
//     in batches, and reconnects by itself.
//   - Package [github.com/goroce/roce/transport/stream] gives a byte stream, for net/http, TLS and
//     gRPC.
//   - A [Conn] gives messages and one-sided operations on plain slices. It comes from
//     [Device.Dial], or from [Device.Listen] and [Listener.Accept].
//   - The verbs are RDMA's standard low-level API. [Device.NewPD], [Device.NewCQ] and
//     [Device.NewQP] make the objects of packages [mr] and [qp]. Connect a queue pair by hand with
//     [qp.QP.Connect], or by address with [Device.Connect] and [Request.AcceptQP], which give a
//     [QPConn].
//
// # Terms
//
//   - A SEND is a message to the peer's program. A READ, a WRITE and an atomic operation are
//     one-sided: they access the peer's memory without its program taking part.
//   - A region is memory that is registered for such access, under a key. A protection domain (PD)
//     groups regions with the queue pairs through which their keys work.
//   - A queue pair (QP) is an RDMA endpoint, much like a socket. It is a reliable connection (RC),
//     an unreliable connection (UC), or for unreliable datagrams (UD). A program posts (queues)
//     requests on it, and buffers for incoming messages, called receives. A completion queue (CQ)
//     reports how each ended. Package [qp] explains the states, such as RESET, INIT and ERR.
//   - The connection manager is the standard handshake that connects queue pairs by address. Its
//     messages can carry private data, which is a few bytes of the application's own.
//   - The engine is the code that carries out requests, as a NIC would.
//
// # Addresses
//
// A device has an IP address and a UDP port, by default 4791. The port in Dial, Connect and Listen
// is a service port instead, which selects a listener within the device and belongs to no socket.
// [Addr] gives the form that holds both ports.
//
// # Configs
//
// In every config a zero value means a good default. Where zero is also a real value the field is a
// pointer, and nil means the default:
//
//	transport.Config{Poll: new(time.Duration(0))}
//
// A listener keeps its config, so do not change what the config's slices and pointers refer to.
//
// # Ending
//
// Every call that blocks takes a context, and ends when its object or its device is closed. Closing a
// connection does not discard what the peer can still be sent, but closing its device does. End a
// program with [Device.Shutdown], which delivers for as long as its context allows.
//
// # Errors
//
// Test errors with [errors.Is]: for [ErrRefused], [ErrUnreachable], [ErrClosedByPeer],
// [net.ErrClosed], or a status such as [qp.RemoteAccessError]. The error of a failed operation
// holds a [*qp.Error], which tells whether the operation may have taken effect.
//
// A device encrypts and authenticates only if its [Config] has a Key or TLS. To test code with no
// network, or with a bad one, see package [github.com/goroce/roce/transport/rocetest].
package transport
