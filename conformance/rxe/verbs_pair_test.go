package rxe

import (
	"bytes"
	"cmp"
	"context"
	"math/rand/v2"
	"net/netip"
	"testing"

	"github.com/goroce/roce/conformance/rxe/lab"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
)

// A verbsEnd is a queue pair with one buffer, ours or rxe's, so that a scenario
// is written once and runs in both directions.
type verbsEnd interface {
	endpoint() qp.Endpoint
	remote() mr.Remote
	put(offset int, data []byte)
	get(offset, length int) []byte
	recv(id uint64, offset, length int)
	send(wr qp.SendWR, offset, length int)
	wait() qp.Completion
	solicited() bool // since the last call
	window(offset, length int) mr.Remote
	aim(addr netip.Addr, qpn packet.QPN)
	attach(group netip.Addr)
}

// A verbsSetup describes a pair of ends. Zero fields have defaults.
type verbsSetup struct {
	name             string
	ipv6, shared     bool
	device           transport.Config
	typ              qp.Type
	mtu, size        int
	rights, qpRights mr.Access
	readOnly         bool // rxe's buffer lacks LocalWrite
	rnrRetries       *int
}

const dataRights = mr.RemoteWrite | mr.RemoteRead | mr.RemoteAtomic

var (
	bothFamilies = []verbsSetup{{name: "ipv4"}, {name: "ipv6", ipv6: true}}
	everyPath    = []verbsSetup{
		{name: "ipv4"},
		{name: "ipv6", ipv6: true, mtu: 4096},
		{name: "ipv4-portable", device: transport.Config{Portable: true}, mtu: 4096},
		{name: "ipv6-portable", device: transport.Config{Portable: true}, ipv6: true, mtu: 256},
	}
)

func (s verbsSetup) addr(n *lab.Node) netip.Addr {
	if s.ipv6 {
		return n.IPv6
	}
	return n.IPv4
}

// A verbsPair is our queue pair and rxe's, connected. In a scenario, from is the
// one that sends requests.
type verbsPair struct {
	*testing.T
	verbsSetup
	ours     *engineEnd
	theirs   *kernelEnd
	from, to verbsEnd
	random   *rand.ChaCha8
}

func newVerbsPair(t *testing.T, l *lab.Lab, s verbsSetup) *verbsPair {
	s.typ, s.mtu, s.size = cmp.Or(s.typ, qp.RC), cmp.Or(s.mtu, 1024), cmp.Or(s.size, 256<<10)
	s.rights = cmp.Or(s.rights, dataRights)
	s.qpRights, s.rnrRetries = cmp.Or(s.qpRights, s.rights), cmp.Or(s.rnrRetries, new(qp.RNRForever))
	p := &verbsPair{T: t, verbsSetup: s, ours: newEngineEnd(t, l, s), theirs: newKernelEnd(t, l, s), random: rand.NewChaCha8([32]byte{})}
	p.theirs.connect(p.ours.endpoint(), s)
	p.ours.connect(p.theirs.endpoint(), s)
	p.from, p.to = p.ours, p.theirs
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("our device: %+v\nour queue pair: %v", p.ours.dev.Stats(), p.ours.qp.Err())
		}
	})
	return p
}

// bothWays runs a scenario with each end as the requester.
func bothWays(t *testing.T, l *lab.Lab, s verbsSetup, scenario func(p *verbsPair)) {
	t.Run(s.name+"/to-rxe", func(t *testing.T) { scenario(newVerbsPair(t, l, s)) })
	t.Run(s.name+"/from-rxe", func(t *testing.T) {
		p := newVerbsPair(t, l, s)
		p.from, p.to = p.to, p.from
		scenario(p)
	})
}

func orFatal(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// fill gives part of e's buffer fresh contents, and returns them.
func (p *verbsPair) fill(e verbsEnd, offset, length int) []byte {
	data := make([]byte, length)
	_, _ = p.random.Read(data)
	e.put(offset, data)
	return data
}

func (p *verbsPair) holds(e verbsEnd, offset int, want []byte) {
	p.Helper()
	got := e.get(offset, len(want))
	if bytes.Equal(got, want) {
		return
	}
	i := 0
	for got[i] == want[i] {
		i++
	}
	p.Fatalf("%T: byte %d of %d at offset %d is %#x, want %#x", e, i, len(want), offset, got[i], want[i])
}

// completes checks every field of e's next completion that is defined. It fills
// in the QP numbers of want.
func (p *verbsPair) completes(e verbsEnd, want qp.Completion) {
	p.Helper()
	got := e.wait()
	cause := got.Err
	want.QPN = e.endpoint().QPN
	switch {
	case got.Status != qp.Success:
		got = qp.Completion{ID: got.ID, QPN: got.QPN, Status: got.Status}
	case want.Op == qp.CompletedFlush: // it moves no data, so its length is undefined
		want.Len = got.Len
	case want.Op&qp.CompletedRecv != 0 && (p.typ == qp.UD || e == p.ours): // rxe names only UD senders
		want.SrcQP = p.from.endpoint().QPN
	}
	if got != want {
		p.Fatalf("%T completes (%v)\n got %+v\nwant %+v", e, cause, got, want)
	}
}

// An engineEnd is a queue pair of ours, on a device in this process.
type engineEnd struct {
	t         *testing.T
	dev       *transport.Device
	pd        *mr.PD
	cq        *qp.CQ
	qp        *qp.QP
	region    *mr.Region
	to        *qp.AddressHandle
	persisted chan [2]int // the offset and length of each persistent FLUSH
}

func newEngineEnd(t *testing.T, l *lab.Lab, s verbsSetup) *engineEnd {
	e := &engineEnd{t: t, persisted: make(chan [2]int, 16)}
	var err error
	s.device.Addr = s.addr(l.Host).String()
	e.dev, err = transport.Open(s.device)
	orFatal(t, err)
	t.Cleanup(func() { orFatal(t, e.dev.Close()) })
	if info := e.dev.Info(); info.GSO == s.device.Portable {
		t.Fatalf("Portable is %t, and so is GSO", info.GSO)
	}
	e.pd = e.dev.NewPD()
	e.cq, err = e.dev.NewCQ(256)
	orFatal(t, err)
	e.qp, err = e.dev.NewQP(e.pd, qp.Config{Type: s.typ, SendCQ: e.cq})
	orFatal(t, err)
	// The bytes of the base and the key all differ, so that any swap shows.
	e.region, err = e.pd.Register(make([]byte, s.size), mr.Config{
		Access: s.rights | mr.LocalWrite | mr.WindowBind,
		Base:   new(uint64(0x0102030405060708)),
		Key:    packet.RKeyFromUint32(0xA1B2C3D4),
		Shared: s.shared,
		Persist: func(offset, length int) error {
			e.persisted <- [2]int{offset, length}
			return nil
		},
	})
	orFatal(t, err)
	return e
}

func (e *engineEnd) endpoint() qp.Endpoint { return e.qp.Endpoint() }
func (e *engineEnd) remote() mr.Remote     { return e.region.Remote() }

func (e *engineEnd) connect(peer qp.Endpoint, s verbsSetup) {
	switch s.typ {
	case qp.UD:
		orFatal(e.t, e.qp.Connect(qp.Endpoint{}, qp.Attr{QKey: new(packet.QKey(verbsQKey))}))
		e.aim(peer.Addr.Addr(), peer.QPN)
	case qp.UC:
		orFatal(e.t, e.qp.Connect(peer, qp.Attr{MTU: s.mtu}))
	default:
		orFatal(e.t, e.qp.Connect(peer, qp.Attr{MTU: s.mtu, Access: &s.qpRights, RNRRetries: s.rnrRetries}))
	}
}

func (e *engineEnd) aim(addr netip.Addr, qpn packet.QPN) {
	var err error
	e.to, err = e.qp.NewAddressHandle(qp.Destination{Addr: netip.AddrPortFrom(addr, packet.Port), QPN: qpn})
	orFatal(e.t, err)
}

func (e *engineEnd) put(offset int, data []byte) {
	_, err := e.region.WriteAt(data, int64(offset))
	orFatal(e.t, err)
}

func (e *engineEnd) get(offset, length int) []byte {
	data := make([]byte, length)
	_, err := e.region.ReadAt(data, int64(offset))
	orFatal(e.t, err)
	return data
}

func (e *engineEnd) list(offset, length int) []mr.Span {
	if length == 0 {
		return nil
	}
	return []mr.Span{e.region.Span(offset, length)}
}

func (e *engineEnd) recv(id uint64, offset, length int) {
	_, err := e.qp.PostRecv(qp.RecvWR{ID: id, SGL: e.list(offset, length)})
	orFatal(e.t, err)
}

func (e *engineEnd) send(wr qp.SendWR, offset, length int) {
	if wr.Op != qp.Flush {
		wr.SGL = e.list(offset, length)
	}
	wr.To = e.to
	_, err := e.qp.PostSend(wr)
	orFatal(e.t, err)
}

func (e *engineEnd) wait() qp.Completion {
	e.t.Helper()
	ctx, cancel := context.WithTimeout(e.t.Context(), lab.Timeout)
	defer cancel()
	var c [1]qp.Completion
	_, err := e.cq.Wait(ctx, c[:])
	orFatal(e.t, err)
	return c[0]
}

func (e *engineEnd) solicited() bool {
	defer e.cq.ArmSolicited()
	select {
	case <-e.cq.Notify():
		return true
	default:
		return false
	}
}

func (e *engineEnd) window(offset, length int) mr.Remote {
	w, err := e.pd.NewWindow(mr.Type2)
	orFatal(e.t, err)
	binding := w.Binding(e.region.Span(offset, length), mr.RemoteWrite)
	orFatal(e.t, e.qp.Do(e.t.Context(), qp.SendWR{Op: qp.BindWindow, Bind: &binding}))
	return binding.Remote()
}

func (e *engineEnd) attach(group netip.Addr) { orFatal(e.t, e.qp.Attach(group)) }
