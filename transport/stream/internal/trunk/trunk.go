// Package trunk carries the streams that one device has dialled to another. A trunk has two queue
// pairs: the quick lane for short writes and all control, and the bulk lane for the rest.
//
// The engine hands each packet straight to the stream that it is for (inbound.go), and a
// lone Write posts its own frame (quick.go), so neither passes through another goroutine.
package trunk

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/hello"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/channel"
	"github.com/goroce/roce/transport/stream/internal/framing"
	"github.com/goroce/roce/transport/stream/internal/pipe"
)

const (
	// A trunk without streams is kept for so long, in case another is dialled. The client
	// ends it, so that no dial crosses the end. The server's time is for a client that is gone.
	clientLinger = 500 * time.Millisecond
	serverLinger = time.Minute

	// reapDelay is how long an idle trunk may keep the pages of its last writes.
	reapDelay = 100 * time.Millisecond
)

// A Trunk is one end of a trunk. It is safe for concurrent use.
type Trunk struct {
	eng         *engine.Engine
	quick, bulk lane
	attr        qp.Attr
	door        func(*Stream) // is shown each stream that the client opens; nil at the client
	bell        chan struct{} // has serve post what is waiting
	woken       atomic.Int32  // calls of Read that have data, and have not run yet

	// These are set by the time the trunk starts, and the addresses by the time it is a server.
	local, remote transport.Addr
	tls           *tls.ConnectionState
	way           link.Envelope
	conn          *transport.QPConn
	path          *path.Path

	// mu guards what follows, the sending halves of the lanes, and the streams. It is never
	// held while the engine sends, or while arriving data is copied. A step takes it, so it
	// is not held either in any call on a queue pair that waits for a step to end.
	mu      sync.Mutex
	streams map[framing.StreamID]*Stream
	lastID  framing.StreamID
	started bool
	retired bool  // it takes no more dials
	err     error // why it has ended, or is about to

	posting, postAgain bool // a goroutine is posting, and another has left it more
	watchers           int  // calls that wait for an acknowledgement

	outgoing
	bulkLine
	allowance
	reaper, idler alarm
}

// Offer prepares a trunk and its first stream. Either Start or Withdraw must follow.
func Offer(dev *transport.Device, attr qp.Attr, peerTimeout *time.Duration, first Options) (*Trunk, *Stream, error) {
	if err := CheckLimits(dev.Info().Limits); err != nil {
		return nil, nil, err
	}
	t := &Trunk{bell: make(chan struct{}, 1), streams: make(map[framing.StreamID]*Stream)}
	if err := t.quick.init(t, dev, channel.Config{PeerTimeout: peerTimeout}); err != nil {
		return nil, nil, err
	}
	if err := t.bulk.init(t, dev, channel.Config{PD: t.quick.ch.PD}); err != nil {
		t.quick.ch.Destroy()
		return nil, nil, fmt.Errorf("streams need two queue pairs for each peer: %w", err)
	}
	t.eng, t.attr = t.quick.account.Engine(), t.quick.ch.Attr(attr)
	t.reaper.ring, t.idler.ring, t.timer.ring = t.onReaper, t.onIdle, t.onAllowanceTimer
	s := t.newStream()
	s.configure(first)
	return t, s, nil
}

// QP returns the queue pair that the handshake is to connect.
func (t *Trunk) QP() *qp.QP { return t.quick.ch.QP }

// Describe returns this end's part of the handshake, with the terms of the first stream.
func (t *Trunk) Describe(first *Stream) transport.QPConnConfig {
	end := t.bulk.ch.QP.Endpoint()
	return transport.QPConnConfig{Attr: t.attr, PrivateData: framing.Hello{
		Version: framing.Version, Terms: first.terms(), TrafficClass: *cmp.Or(t.attr.TrafficClass, new(uint8)),
		Quick: t.quick.ch.Region.Remote(), Bulk: t.bulk.ch.Region.Remote(), QPN: end.QPN, PSN: end.PSN,
	}.Encode()}
}

// Meet takes the peer's hello, and connects the bulk lane as the quick one is connected. A
// server calls it before it replies, with the door that the client's further streams come to.
func (t *Trunk) Meet(info transport.ConnInfo, theirs framing.Hello, first *Stream, door func(*Stream)) error {
	way := link.Envelope{Src: info.Local.Device, Translated: info.Translated}
	if info.TLS != nil {
		session := t.eng.Seal.Find(info.TLS)
		if session == nil {
			return link.ErrSessionOver
		}
		way = session.Route()
	}
	addrs, err := pipe.TakeAddrs(t.eng, info.Local, info.Remote, door == nil)
	if err != nil {
		return err
	}
	engine.OwnerOf(t.quick.ch.QP).DelayACKs()
	attr := t.attr
	attr.Source, attr.MTU = info.Local.Device.Addr(), info.MTU
	if door != nil {
		attr.TrafficClass = cmp.Or(attr.TrafficClass, &theirs.TrafficClass)
	}
	t.mu.Lock()
	t.local, t.remote, t.tls, t.way, t.door = info.Local, info.Remote, info.TLS, way, door
	t.quick.remote, t.bulk.remote, t.mtu = theirs.Quick, theirs.Bulk, info.MTU
	first.addrs = addrs
	first.meet(theirs.Terms)
	first.open = true
	t.mu.Unlock()
	engine.OwnerOf(t.bulk.ch.QP).Agree(engine.Terms{Route: way})
	return t.bulk.ch.QP.Connect(qp.Endpoint{Addr: info.Remote.Device, QPN: theirs.QPN, PSN: theirs.PSN}, attr)
}

// Start begins to serve a trunk whose handshake is over. It calls ended once the trunk has.
func (t *Trunk) Start(conn *transport.QPConn, ended func()) {
	quick := engine.OwnerOf(t.quick.ch.QP)
	engine.OwnerOf(t.bulk.ch.QP).Introduce(quick.Introduced())
	shared := quick.Path()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.path, t.conn, t.started = shared, conn, true
	if t.door == nil {
		// The server leaves the bulk lane alone until this shows that our end is connected.
		t.peerIsReady = true
		t.pad(framing.RecordLen)
	}
	t.quick.ch.KeepAlive(t.eng)
	go func() {
		t.serve()
		ended()
	}()
	t.noteIdle()
	t.advance()
}

// Peer returns what the server has said of itself, as far as that is known.
func (t *Trunk) Peer() (peer path.Peer) {
	return *cmp.Or(engine.OwnerOf(t.quick.ch.QP).Introduced(), &peer)
}

// Serves reports whether the trunk takes new streams to a life of a device.
func (t *Trunk) Serves(life hello.Instance) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return !t.retired && t.way.MayBegin(0) && t.Peer().Instance == life
}

// IsRetired reports whether the trunk takes no further streams.
func (t *Trunk) IsRetired() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.retired
}

// Retire has a client's trunk take no further streams, and end with its last.
func (t *Trunk) Retire() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.retired = true
	t.noteIdle()
}

// Withdraw frees a trunk that has not started, and its first stream.
func (t *Trunk) Withdraw(first *Stream, cause error) {
	t.free(cause)
	first.Release()
}

// serve posts what writers have left to it, and what had to wait for an acknowledgement.
func (t *Trunk) serve() {
	for bulkFailed := t.bulk.ch.QP.Failed(); ; {
		select {
		case <-t.bell:
			runtime.Gosched() // so that all who can run now add their writes first
		case <-t.quick.ch.SendCQ.Notify():
		case <-t.bulk.ch.SendCQ.Notify():
		case <-bulkFailed:
			t.quick.ch.QP.Fail(t.bulk.ch.QP.Err())
			bulkFailed = nil
		case <-t.conn.Done():
			t.free(t.conn.Err())
			return
		}
		t.mu.Lock()
		t.advance()
		t.mu.Unlock()
	}
}

// free ends all streams, and gives everything back.
func (t *Trunk) free(cause error) {
	t.quick.ch.Destroy()
	t.bulk.ch.QP.Fail(cause) // which first takes what has arrived
	t.bulk.ch.Destroy()

	t.mu.Lock()
	defer t.mu.Unlock()
	t.reap()
	t.err, t.retired = cmp.Or(t.err, cause), true
	for _, s := range t.streams {
		s.stop(t.err)
	}
	t.dropFrames()
	t.endAllowance()
	t.reaper.stop()
	t.idler.stop()
}

// forget removes a stream, whose further records are then ignored.
func (t *Trunk) forget(s *Stream) {
	delete(t.streams, s.id)
	t.noteIdle()
}

func (t *Trunk) noteIdle() {
	switch {
	case len(t.streams) > 0 || !t.started || t.err != nil:
	case t.door == nil && t.retired:
		t.idler.reset(0)
	case t.door == nil:
		t.idler.reset(clientLinger)
	default:
		t.idler.reset(serverLinger)
	}
}

func (t *Trunk) onIdle() {
	t.mu.Lock()
	idle := len(t.streams) == 0
	t.retired = t.retired || idle
	t.mu.Unlock()
	if idle {
		_ = t.conn.Close()
	}
}

// view returns the state of the path, which is zero until the trunk has started.
func (t *Trunk) view() path.View {
	if t.path == nil {
		return path.View{}
	}
	return t.path.View()
}

// An alarm is a timer that is made when it is first set.
type alarm struct {
	ring  func()
	timer *time.Timer
}

func (a *alarm) reset(d time.Duration) {
	if a.timer == nil {
		a.timer = time.AfterFunc(d, a.ring)
	} else {
		a.timer.Reset(d)
	}
}

func (a *alarm) stop() {
	if a.timer != nil {
		a.timer.Stop()
	}
}
