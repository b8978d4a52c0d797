// Package link is the boundary between the engine and a network: batches of
// datagrams, and the sockets and hosts that carry them. Real UDP and the
// in-memory test network both implement it.
package link

import (
	"errors"
	"net/netip"
	"time"
)

// Errors that a Network or Socket wraps, so that the engine can name a cause.
var (
	ErrAddrInUse = errors.New("address already in use")
	ErrNoRoute   = errors.New("no route to host")
	ErrTooLarge  = errors.New("datagram exceeds the link's MTU")
	ErrNoSource  = errors.New("source address is not on this host")
	ErrSendFull  = errors.New("send buffer is full")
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
	// way there. A valid from fixes the local address. It sends nothing.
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
	Buffer   int           // bytes to ask for in each direction
	Poll     time.Duration // how long to poll after traffic before parking; 0 for never
	Portable bool          // one datagram per call, through the standard library
	NoGSO    bool          // batched calls, but no segmentation or coalescing
}

// Info is what a Socket was granted.
type Info struct {
	Addr          netip.AddrPort
	ReceiveBuffer int // comparable with Options.Buffer, so not doubled as Linux reports it
	SendBuffer    int
	GSO, GRO      bool
	Batched       bool   // sendmmsg and recvmmsg
	Overflows     uint64 // datagrams that the kernel dropped for want of buffer
}

// A Socket carries datagrams. It is safe for concurrent use.
type Socket interface {
	// Serve hands arrivals to receive, one call at a time, until Close. It is
	// called once.
	Serve(receive Receiver)

	// Send seals b for the way it will travel (see [Batch.Seal]) and sends it
	// from b.Src. It waits a bounded time for buffer space. The caller keeps b.
	Send(b *Batch) error

	// AfterPoll arranges for w to be woken, once, when the socket has polled
	// for d more or stops polling. It returns false, and arranges nothing, if
	// the socket is not polling now.
	AfterPoll(d time.Duration, w Waker) bool

	// Join starts receiving a multicast group on the interface that has the
	// address local, and Leave stops. The caller joins a group once.
	Join(group, local netip.Addr) error
	Leave(group, local netip.Addr) error

	Info() Info

	// Close makes Serve return once no [Job] is running, and later sends fail with net.ErrClosed.
	Close() error
}

// A Receiver is handed a batch from [NewBatch] with every field but Counted
// set. It must not block. If it returns true it has taken the batch over;
// otherwise the socket may use it again.
type Receiver func(b *Batch) (taken bool)

// A Loan is a reader's offer to do a receiver's work itself. Waking another
// goroutine also wakes another thread, which costs more than most packets do.
type Loan struct {
	Job    Job  // the first that the arrivals were for; the reader runs or wakes it
	Others bool // they were for more than that one
}

// Assign sees to it that job is run. A nil Loan wakes it.
func (l *Loan) Assign(job Job) {
	switch {
	case l == nil:
		job.Wake()
	case l.Job == nil:
		l.Job = job
	case l.Job != job:
		l.Others = true
		job.Wake()
	}
}

// A Job is work that has a goroutine of its own, which another may stand in for.
type Job interface {
	Waker

	// Run does a bounded part of the work. It may block in the user's code.
	Run() Outcome
}

// An Outcome is how a run of a Job went.
type Outcome struct {
	More bool // it must be run again, or woken
	Woke bool // another goroutine may now be waiting for the processor
}

// A Waker is something to nudge. Wake never blocks.
type Waker interface{ Wake() }
