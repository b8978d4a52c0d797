package main

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

const (
	testNQN    = "nqn.2026-12.test:disk"
	testBlocks = 1024
	testDepth  = 32
)

// A cachedDisk keeps what was written apart from what would survive a power cut.
type cachedDisk struct {
	mu             sync.Mutex
	cache, durable []byte
	err            error // of every call
}

func (d *cachedDisk) do(f func()) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.err == nil {
		f()
	}
	return d.err
}

func (d *cachedDisk) ReadAt(p []byte, offset int64) (n int, err error) {
	err = d.do(func() { n = copy(p, d.cache[offset:]) })
	return n, err
}

func (d *cachedDisk) WriteAt(p []byte, offset int64) (n int, err error) {
	err = d.do(func() { n = copy(d.cache[offset:], p) })
	return n, err
}

func (d *cachedDisk) Sync() error { return d.do(func() { copy(d.durable, d.cache) }) }

func (d *cachedDisk) fail(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.err = err
}

func (d *cachedDisk) contents() (cache, durable []byte) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.cache), slices.Clone(d.durable)
}

// A host is a small NVMe initiator, with a target to talk to.
type host struct {
	t      *testing.T
	disk   *cachedDisk
	node   *rocetest.Host
	server *transport.Device
	addr   string
}

// withHost runs test on virtual time, over links like link.
func withHost(t *testing.T, link rocetest.Link, test func(*testing.T, *host)) {
	synctest.Test(t, func(t *testing.T) {
		const size = testBlocks * blockSize
		network := rocetest.NewNetwork(t, rocetest.Config{Seed: 1, Link: link})
		server := network.NewHost()
		h := &host{t: t, node: network.NewHost(), server: server.Open(transport.Config{Addr: server.Addr().String()})}
		h.disk = &cachedDisk{cache: make([]byte, size), durable: make([]byte, size)}
		target, err := newTarget(testNQN, h.disk, size, slog.New(slog.NewTextHandler(t.Output(), nil)))
		h.must(err)
		ln, err := h.server.Listen(":4420")
		h.must(err)
		h.addr = ln.Addr().String()

		served := make(chan error)
		go func() { served <- target.serve(t.Context(), h.server, ln) }()
		t.Cleanup(func() { h.must(<-served) })
		test(t, h)
	})
}

func (h *host) must(err error) {
	h.t.Helper()
	if err != nil {
		h.t.Fatal(err)
	}
}

// A hostQueue is the host's end of a queue.
type hostQueue struct {
	*host
	*rocetest.End
	conn    *transport.QPConn
	id      uint16
	lastID  uint16
	answers [testDepth][16]byte
}

func (h *host) dialWith(cfg transport.QPConnConfig) (*hostQueue, error) {
	q := &hostQueue{host: h, End: h.node.NewEnd(rocetest.EndConfig{Size: maxTransfer})}
	h.must(q.QP.Modify(qp.Init, qp.Attr{}))
	for i := range uint64(testDepth) {
		q.postAnswer(i)
	}
	var err error
	q.conn, err = q.Device.Connect(h.t.Context(), h.addr, q.QP, cfg)
	return q, err
}

func (h *host) dial(id uint16) *hostQueue {
	h.t.Helper()
	q, err := h.dialWith(transport.QPConnConfig{PrivateData: encode(queueRequest{QueueID: id, RecvSize: testDepth, SendSize: testDepth - 1})})
	h.must(err)
	q.id = id
	return q
}

func (q *hostQueue) postAnswer(i uint64) {
	_, err := q.QP.PostRecv(qp.RecvWR{ID: i, SGL: sgl(q.answers[i][:])})
	q.must(err)
}

// attach makes an enabled controller with one I/O queue.
func (h *host) attach(keepAlive time.Duration) (admin, io *hostQueue) {
	h.t.Helper()
	admin = h.dial(0)
	c := admin.connectCommand()
	c.CDW12 = uint32(keepAlive.Milliseconds())
	id := admin.expect(0, c, connectPayload(anyController, testNQN, "host")...)
	admin.expect(0, setCC(ccEnable))
	io = h.dial(1)
	io.expect(0, io.connectCommand(), connectPayload(uint16(id), testNQN, "host")...)
	return admin, io
}

func (q *hostQueue) connectCommand() command {
	return command{
		Opcode: opFabrics, NSID: fabricsConnect, Data: inCapsule(0, connectDataSize),
		CDW10: uint32(q.id) << 16, CDW11: testDepth - 1,
	}
}

func connectPayload(controller uint16, subsystem, host string) []byte {
	data := connectData{ControllerID: controller}
	copy(data.Subsystem[:], subsystem)
	copy(data.Host[:], host)
	return encode(data)
}

func setCC(value uint32) command {
	return command{Opcode: opFabrics, NSID: fabricsPropertySet, CDW11: propertyCC, CDW12: value}
}

func transfer(op opcode, first uint64, blocks int, data descriptor) command {
	return command{
		Opcode: op, NSID: namespaceID, Data: data,
		CDW10: uint32(first), CDW11: uint32(first >> 32), CDW12: uint32(blocks - 1),
	}
}

func inCapsule(offset uint64, n int) descriptor {
	return descriptor{Type: sglInCapsule, Addr: offset, Length: [3]byte{byte(n), byte(n >> 8), byte(n >> 16)}}
}

func keyed(remote mr.Remote) descriptor {
	d := inCapsule(remote.Addr, int(remote.Length))
	d.Type, d.Key = sglKeyed, remote.Key.Uint32()
	return d
}

// memory describes the first n bytes of the queue's buffer.
func (q *hostQueue) memory(n int) descriptor { return keyed(q.Region.Remote().Slice(0, uint64(n))) }

func (q *hostQueue) submit(c command, data ...byte) {
	q.t.Helper()
	q.lastID++
	c.ID, c.Flags = q.lastID, c.Flags|flagsSGL
	_, err := q.QP.PostSend(qp.SendWR{Op: qp.Send, Flags: qp.Signaled, SGL: sgl(append(encode(c), data...))})
	q.must(err)
	q.NextSend()
}

func (q *hostQueue) next() (completion, qp.Completion) {
	q.t.Helper()
	arrival := q.NextRecv()
	q.must(arrival.Err)
	c, _ := decode[completion](q.answers[arrival.ID][:arrival.Len])
	q.postAnswer(arrival.ID)
	return c, arrival
}

// expect runs a command that must end with a status, and returns its result.
func (q *hostQueue) expect(want status, c command, data ...byte) uint64 {
	q.t.Helper()
	q.submit(c, data...)
	got, _ := q.next()
	if got.Status != want.field() || got.ID != q.lastID || got.QueueID != q.id || got.Head != q.lastID%testDepth {
		q.t.Errorf("command %+v\ncompleted as %+v\nwith %v, want %v", c, got, status(got.Status>>1&0x7ff), want)
	}
	return got.Result
}

// ends waits for the connection to end.
func (q *hostQueue) ends() {
	q.t.Helper()
	ctx, cancel := context.WithTimeout(q.t.Context(), 2*connectTimeout)
	defer cancel()
	select {
	case <-q.conn.Done():
	case <-ctx.Done():
		q.must(errors.New("the queue stays connected"))
	}
}

// queuesLeft waits for things to settle, and counts the target's queue pairs.
func (h *host) queuesLeft() int {
	time.Sleep(time.Second)
	return h.server.Stats().QPs
}
