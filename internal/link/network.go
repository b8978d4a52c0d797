// Package link is the boundary between the engine and a network: batches of
// datagrams, and the sockets and hosts that carry them. Real UDP and the
// in-memory test network both implement it. They only move datagrams: the engine
// brings the goroutines that read and send.
package link

import (
	"errors"
	"net/netip"
)

// Errors that a Network or Socket wraps, so that the engine can name a cause.
var (
	ErrAddrInUse = errors.New("address already in use")
	ErrNoRoute   = errors.New("no route to host")
	ErrTooLarge  = errors.New("datagram exceeds the link's MTU")
	ErrNoSource  = errors.New("source address is not on this host")
	ErrSendFull  = errors.New("send buffer is full")
	ErrBlocked   = errors.New("a local firewall or route refuses to send to it")
	ErrNoGSO     = errors.New("the route refused a segmented send")
)

// A Network is one host's view of the network. It is safe for concurrent use.
type Network interface {
	// Listen opens a socket for one address family. The address may be that
	// family's wildcard, and port 0 picks a free port.
	Listen(addr netip.AddrPort, opts Options) (Socket, error)

	// Addresses lists the unicast addresses of the interfaces that are up.
	Addresses() ([]Address, error)

	// Watch calls changed, from one goroutine at a time, after addresses or
	// links may have changed. No call is running or starts once stop returns.
	Watch(changed func()) (stop func(), err error)

	// Route returns the local address that reaches dst and the IP MTU on the
	// way there, as far as it is known without ICMP. A valid from fixes the local address. It sends nothing.
	Route(from, dst netip.Addr) (src netip.Addr, mtu int, err error)
}

// An Address is an IP address of the host and the interface that has it.
type Address struct {
	IP        netip.Addr // never IPv4-mapped; has the interface as zone if IPv6 link-local
	Interface string
	Index     int
	MAC       [6]byte
	VLAN      uint16 // 0 if untagged
	MTU       int
}

// Options configure a Socket.
type Options struct {
	Buffer   int  // bytes to ask for in each direction
	Portable bool // one datagram per call, through the standard library
	NoGSO    bool // batched calls, but no segmentation
	NoGRO    bool // nor coalescing

	// OnICMP is told of ICMP errors, where the socket can see them. It is called within a send or
	// a receive, and must neither wait nor keep the quote.
	OnICMP func(ICMPError)
}

// Info is what a Socket was granted.
type Info struct {
	Addr          netip.AddrPort
	ReceiveBuffer int // comparable with Options.Buffer, so not doubled as Linux reports it
	SendBuffer    int
	GSO, GRO      bool
	Batched       bool   // sendmmsg and recvmmsg
	Overflows     uint64 // datagrams that the kernel dropped for want of buffer
	QueueDrops    uint64 // datagrams that it dropped on their way out
}

// A Socket carries datagrams. It is safe for concurrent use.
type Socket interface {
	// Receiver returns the socket's reading end. It is called once.
	Receiver() Receiver

	// Send sends b from b.Src, in the way that [Batch.SetICRC] has prepared it for. If a
	// segmented send fails with [ErrNoGSO], sending singly may still work. Send
	// waits a bounded time for buffer space. The caller keeps b.
	Send(b *Batch) error

	// Join starts receiving a multicast group on the interface that has the address
	// local, and Leave stops. The caller joins a group once. If the group's
	// datagrams do not come to the socket's own Receiver, Join returns another,
	// which lasts until Leave or Close.
	Join(group, local netip.Addr) (Receiver, error)
	Leave(group, local netip.Addr) error

	Info() Info

	// Close ends the Receivers, and makes later sends fail with net.ErrClosed.
	Close() error
}

// A Sharer is a Socket whose port can have several.
type Sharer interface {
	// Share opens another socket at the same address. The datagrams of any one source address
	// and port go to just one of them, as long as no more are opened.
	Share(Options) (Socket, error)
}

// A Receiver is where datagrams arrive. One goroutine at a time may use it.
type Receiver interface {
	// Receive waits for datagrams, puts them in the first n entries of batches, and
	// returns n. It reuses or frees the batch that it finds in an entry, so the
	// caller sets an entry to nil to keep its batch. The only error is net.ErrClosed.
	Receive(batches *Batches) (n int, err error)
}

// A Poller is a Receiver that can also be asked without waiting.
type Poller interface {
	Receiver

	// Poll is Receive, but returns 0 if nothing has arrived.
	Poll(batches *Batches) (n int, err error)

	// Wait returns once there may be something to read. The only error is net.ErrClosed. Meanwhile
	// another goroutine may call Poll, and may say by Watch whether Wait is to notice datagrams at all.
	Wait() error
	Watch(on bool)

	// Yield lets the runtime wake the program's other goroutines whose sockets are
	// ready. It does not look at those while every processor is busy polling.
	Yield()
}

// Batches take what one call of a Receiver brings. More than four would save few
// system calls, and keep the first one's queue pair waiting while the rest are copied.
type Batches [4]*Batch

// Free recycles the batches that are left.
func (bs *Batches) Free() {
	for i, b := range bs {
		if b != nil {
			b.Free()
			bs[i] = nil
		}
	}
}
