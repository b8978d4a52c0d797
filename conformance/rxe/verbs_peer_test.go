package rxe

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/goroce/roce/conformance/rxe/lab"
	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
)

const (
	verbsPeerPort = 7800
	verbsQKey     = 0x11223344 // as in peer.c
)

// startVerbsPeer runs testdata/peer.c in the guest until t ends.
func startVerbsPeer(t *testing.T) *lab.Lab {
	l := lab.Shared(t)
	peer := l.BuildC(t, "testdata/peer.c", "-libverbs", "-pthread")
	l.Guest.Start(t, peer, strconv.Itoa(verbsPeerPort)).WaitTCP(verbsPeerPort)
	return l
}

// A kernelEnd is a queue pair of rxe, driven through peer.c.
type kernelEnd struct {
	t       *testing.T
	conn    net.Conn
	replies *bufio.Reader
	typ     qp.Type
	self    qp.Endpoint
	memory  mr.Remote
}

func newKernelEnd(t *testing.T, l *lab.Lab, s verbsSetup) *kernelEnd {
	conn, err := net.Dial("tcp", netip.AddrPortFrom(l.Guest.IPv4, verbsPeerPort).String())
	orFatal(t, err)
	t.Cleanup(func() { conn.Close() })
	e := &kernelEnd{t: t, conn: conn, replies: bufio.NewReader(conn), typ: s.typ}
	rights := s.rights | mr.LocalWrite | mr.WindowBind
	if s.readOnly {
		rights = s.rights
	}
	r := e.call("create", uint64(s.typ), uint64(s.size), uint64(rights))
	// Its first long message crosses the wrap.
	e.self = qp.Endpoint{Addr: netip.AddrPortFrom(s.addr(l.Guest), packet.Port), QPN: packet.QPN(r[0]), PSN: packet.MaxPSN.Add(-9)}
	e.memory = mr.Remote{Addr: r[1], Key: packet.RKeyFromUint32(uint32(r[2])), Length: uint64(s.size)}
	return e
}

func (e *kernelEnd) request(verb string, args ...uint64) {
	e.t.Helper()
	orFatal(e.t, e.conn.SetDeadline(time.Now().Add(lab.Timeout)))
	for _, n := range args {
		verb += " " + strconv.FormatUint(n, 10)
	}
	_, err := fmt.Fprintln(e.conn, verb)
	orFatal(e.t, err)
}

func (e *kernelEnd) reply() (numbers []uint64) {
	e.t.Helper()
	line, err := e.replies.ReadString('\n')
	fields, ok := strings.CutSuffix(line, " ok\n")
	if !ok {
		e.t.Fatalf("peer.c answers %q (%v)", line, err)
	}
	for field := range strings.FieldsSeq(fields) {
		n, err := strconv.ParseUint(field, 10, 64)
		orFatal(e.t, err)
		numbers = append(numbers, n)
	}
	return numbers
}

func (e *kernelEnd) call(verb string, args ...uint64) []uint64 {
	e.t.Helper()
	e.request(verb, args...)
	return e.reply()
}

func gidHalves(addr netip.Addr) (high, low uint64) {
	gid := addr.As16()
	return binary.BigEndian.Uint64(gid[:]), binary.BigEndian.Uint64(gid[8:])
}

func (e *kernelEnd) endpoint() qp.Endpoint { return e.self }
func (e *kernelEnd) remote() mr.Remote     { return e.memory }

func (e *kernelEnd) aim(addr netip.Addr, qpn packet.QPN) {
	index, _ := strconv.ParseUint(lab.GIDIndex(addr), 10, 8)
	high, low := gidHalves(addr)
	e.call("aim", index, high, low, uint64(qpn))
}

func (e *kernelEnd) connect(peer qp.Endpoint, s verbsSetup) {
	e.aim(peer.Addr.Addr(), peer.QPN)
	e.call("connect", uint64(s.mtu), uint64(peer.PSN), uint64(e.self.PSN), uint64(s.qpRights), uint64(*s.rnrRetries))
}

func (e *kernelEnd) put(offset int, data []byte) {
	e.request("put", uint64(offset), uint64(len(data)))
	_, err := e.conn.Write(data)
	orFatal(e.t, err)
	e.reply()
}

func (e *kernelEnd) get(offset, length int) []byte {
	e.request("get", uint64(offset), uint64(length))
	data := make([]byte, 1+length)
	_, err := io.ReadFull(e.replies, data)
	orFatal(e.t, err)
	e.reply()
	return data[1:]
}

func (e *kernelEnd) recv(id uint64, offset, length int) {
	e.call("recv", id, uint64(offset), uint64(length))
}

func (e *kernelEnd) send(wr qp.SendWR, offset, length int) {
	x, y := uint64(wr.Imm), uint64(0)
	switch wr.Op {
	case qp.SendInvalidate:
		x = uint64(wr.Invalidate.Uint32())
	case qp.CompareSwap:
		x, y = wr.Compare, wr.Swap
	case qp.FetchAdd:
		x = wr.Add
	case qp.Flush:
		x, y = uint64(wr.Placement), uint64(wr.Selectivity)
	}
	e.call("send", wr.ID, uint64(wr.Op), uint64(wr.Flags), uint64(offset), uint64(length),
		wr.Remote.Addr, uint64(wr.Remote.Key.Uint32()), x, y)
}

func (e *kernelEnd) wait() qp.Completion {
	e.t.Helper()
	r := e.call("wait")
	c := qp.Completion{
		ID: r[0], Status: qp.Status(r[1]), Op: qp.CompletionOp(r[2]), Flags: qp.CompletionFlags(r[3]),
		Len: int(r[4]), QPN: packet.QPN(r[6]), SrcQP: packet.QPN(r[7]),
	}
	// Three flags of rxe's are not as libibverbs documents them.
	const kernelWithInvalidate = 4
	if c.Flags&kernelWithInvalidate != 0 {
		c.Flags ^= kernelWithInvalidate | qp.WithInvalidate
		c.Invalidated = packet.RKeyFromUint32(uint32(r[5]))
	}
	if e.typ != qp.UD {
		c.Flags &^= qp.WithGRH // set on every receive
	}
	if c.Op&qp.CompletedRecv == 0 {
		c.Flags &^= qp.WithImm // set for the sender too
	}
	if c.Flags&qp.WithImm != 0 {
		c.Imm = uint32(r[5])
	}
	return c
}

func (e *kernelEnd) solicited() bool { return e.call("solicited")[0] != 0 }

func (e *kernelEnd) window(offset, length int) mr.Remote {
	window := e.memory.Slice(uint64(offset), uint64(length))
	window.Key = packet.RKeyFromUint32(uint32(e.call("window", uint64(offset), uint64(length))[0]))
	return window
}

func (e *kernelEnd) attach(group netip.Addr) {
	high, low := gidHalves(group)
	e.call("attach", high, low)
}
