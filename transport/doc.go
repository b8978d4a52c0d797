// Package transport opens RDMA devices made of UDP sockets, and connects them. It
// needs no kernel module, cgo or privilege, and speaks RoCEv2 as Linux's rdma_rxe
// does.
//
// [Open] returns a [Device], which serves three levels of API:
//
//   - A byte stream, for net/http, TLS and gRPC: package
//     [github.com/goroce/roce/transport/stream].
//   - Messages and one-sided operations on plain slices: a [Conn], from
//     [Device.Dial] or from [Device.Listen] and [Listener.Accept].
//   - Verbs: [Device.NewPD], [Device.NewCQ] and [Device.NewQP] make the objects of
//     packages [mr] and [qp]. Connect a queue pair by hand with [qp.QP.Connect], or
//     by address with [Device.Connect] and [Request.AcceptQP], which give a [QPConn].
//
// # Addresses
//
// A device has an IP address and a UDP port, by default 4791. The port in Dial,
// Connect and Listen is another: a service port, which belongs to the device and
// to no socket. [Addr] gives the form that holds both.
//
// # Configs
//
// In every config a zero value means a good default. Where zero is also a real
// value the field is a pointer, and nil means the default:
//
//	transport.Config{Poll: new(time.Duration(0))}
//
// A listener keeps its config, so leave the slices and pointers in that unchanged.
//
// # Ending
//
// Whatever blocks takes a context, and ends when its object or its device is
// closed. Close waits only briefly; Shutdown delivers what was sent, for as long
// as its context allows.
//
// # Errors
//
// Test errors with [errors.Is]: for [ErrRefused], [ErrUnreachable],
// [ErrClosedByPeer], [net.ErrClosed], or a status such as [qp.RemoteAccessError].
// A failed operation holds a [*qp.Error], which tells whether it may have taken
// effect.
//
// A device encrypts and authenticates only if its [Config] has a Key or TLS. To test code
// with no network, or with a bad one, see package [github.com/goroce/roce/transport/rocetest].
package transport
