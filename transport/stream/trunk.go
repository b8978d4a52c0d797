package stream

import (
	"cmp"
	"fmt"
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goroce/roce/internal/engine"
	"github.com/goroce/roce/internal/link"
	"github.com/goroce/roce/internal/path"
	"github.com/goroce/roce/internal/sched"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/conn"
	"github.com/goroce/roce/transport/stream/internal/framing"
)

const (
	// A trunk without streams is kept for so long, in case another is dialled. The client
	// ends it, so that no dial crosses the end. The server's time is for a client that is gone.
	clientLinger = 500 * time.Millisecond
	serverLinger = time.Minute
)

// A trunk carries the streams that one device has dialled to another. It has two queue pairs: the
// quick lane for short writes and all control, and the bulk lane for the rest. It is safe for
// concurrent use.
//
// The engine hands what arrives straight to the stream that it is for (inbound.go), and a
// lone Write posts its own frame (quick.go), so neither passes through another goroutine.
type trunk struct {
	dev         *device
	quick, bulk lane
	accept      func(*Conn)   // is shown each stream that the client opens; nil at the client
	wakeup      chan struct{} // has serve post what is waiting
	woken       atomic.Int32  // calls of Read that have data, and have not run yet
	copying     atomic.Bool   // a Write holds the lock for long, and will call advance afterwards

	// These are set before the quick lane connects.
	info  transport.ConnInfo
	route link.Envelope
	path  *path.Path

	// mu guards what follows, the sending halves of the lanes, and the streams. It is never
	// held while the engine sends, or while arriving data is copied. A step takes it, so it
	// is not held either in any call on a queue pair that waits for a step to end.
	mu      sync.Mutex
	conn    *transport.QPConn // the quick lane's, once the trunk has started
	streams map[framing.StreamID]*Conn
	lastID  framing.StreamID
	retired bool  // it takes no more dials
	err     error // why it has ended, or is about to

	posting, postAgain bool // a goroutine is posting, and another has left it more
	quickSender
	bulkSender
	allowance
	idler *time.Timer
}

// newTrunk makes a trunk, and returns its first stream. The handshake must follow.
func (d *device) newTrunk(cfg Config) (*Conn, error) {
	t := &trunk{dev: d, wakeup: make(chan struct{}, 1), streams: make(map[framing.StreamID]*Conn)}
	if err := t.quick.init(t, conn.Config{Attr: cfg.Attr, PeerTimeout: cfg.PeerTimeout}); err != nil {
		return nil, err
	}
	if err := t.bulk.init(t, conn.Config{Attr: cfg.Attr, PeerTimeout: cfg.PeerTimeout, PD: t.quick.PD}); err != nil {
		t.quick.Destroy()
		return nil, fmt.Errorf("streams need two queue pairs for each peer: %w", err)
	}
	sched.Join(t.quick.Task(), t.bulk.Task())
	t.idler, t.timer = stoppedTimer(t.onIdle), stoppedTimer(t.onAllowanceTimer)
	first := t.newStream(addrs{})
	first.configure(cfg)
	return first, nil
}

func stoppedTimer(f func()) *time.Timer {
	timer := time.AfterFunc(time.Hour, f)
	timer.Stop()
	return timer
}

func (t *trunk) isClient() bool { return t.accept == nil }

// handshake has the connection manager connect the quick lane, through connect. The caller must
// then run serve. If it fails, the trunk and its first stream are freed.
func (t *trunk) handshake(first *Conn, connect func(*qp.QP, transport.QPConnConfig) (*transport.QPConn, error)) error {
	bulk := t.bulk.QP.Endpoint()
	cfg := transport.QPConnConfig{Attr: t.quick.Attr, PrivateData: framing.Hello{
		Version: framing.Version, Terms: first.terms(), TrafficClass: *cmp.Or(t.quick.Attr.TrafficClass, new(uint8)),
		Quick: t.quick.Region.Remote(), Bulk: t.bulk.Region.Remote(), QPN: bulk.QPN, PSN: bulk.PSN,
	}.Encode()}
	*engine.Reveal(&cfg) = func(info transport.ConnInfo, terms *engine.Terms) error { return t.agree(first, info, terms) }
	quick, err := connect(t.quick.QP, cfg)
	if err != nil {
		t.free(err)
		first.release()
		return err
	}
	t.quick.KeepAlive()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.conn = quick
	if t.isClient() {
		// The server leaves the bulk lane alone until this shows that our end is connected.
		t.peerIsReady = true
		t.send(framing.Record{Kind: framing.Padding})
	}
	t.noteIdle()
	t.advance()
	return nil
}

// agree takes the peer's hello as the quick lane is about to connect, and connects the bulk lane
// on the same terms. Only the quick lane delays its ACKs.
func (t *trunk) agree(first *Conn, info transport.ConnInfo, terms *engine.Terms) error {
	theirs, err := framing.ParseHello(info.PrivateData)
	if err != nil {
		return err
	}
	attr := t.bulk.Attr
	attr.Source, attr.MTU = info.Local.Device.Addr(), info.MTU
	if !t.isClient() {
		attr.TrafficClass = cmp.Or(attr.TrafficClass, &theirs.TrafficClass)
	} else if theirs.Version != framing.Version {
		return framing.Violation("it answers with version %d, which was not offered", theirs.Version)
	}
	t.mu.Lock()
	t.info, t.route, t.quick.remote, t.bulk.remote = info, terms.Route, theirs.Quick, theirs.Bulk
	first.addrs, err = t.takeAddrs(info.Local, info.Remote)
	first.setPeerTerms(theirs.Terms)
	first.open = true
	t.mu.Unlock()
	if err != nil {
		return err
	}
	terms.MovedAt = new(atomic.Int64)
	t.bulk.Agree(*terms)
	err = t.bulk.QP.Connect(qp.Endpoint{Addr: info.Remote.Device, QPN: theirs.QPN, PSN: theirs.PSN}, attr)
	t.path, terms.DelayedACK = t.bulk.Member().Path(), true
	return err
}

// serve posts what writers have left to it, and what had to wait for an acknowledgement. It returns
// when the trunk has ended.
func (t *trunk) serve() {
	for bulkFailed := t.bulk.QP.Failed(); ; {
		select {
		case <-t.wakeup:
			runtime.Gosched() // so that all who can run now add their writes first
		case <-bulkFailed:
			t.quick.QP.Fail(t.bulk.QP.Err())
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
func (t *trunk) free(cause error) {
	t.quick.Destroy()
	t.bulk.QP.Fail(cause) // which first takes what has arrived
	t.bulk.Destroy()

	t.mu.Lock()
	defer t.mu.Unlock()
	t.reap()
	t.err = cmp.Or(t.err, cause)
	for _, c := range t.streams {
		c.stop(t.err)
	}
	for _, r := range t.bulk.receipts {
		r.stream.queue.Truncate(0)
	}
	t.queue.Truncate(0)
	t.quick.receipts, t.bulk.receipts, t.turns, t.starved = nil, nil, nil, nil
	t.endAllowance()
	t.idler.Stop()
}

// takesDials reports whether a client may open another stream. If not, the trunk ends with its
// last. The lock must be held.
func (t *trunk) takesDials() bool {
	if !t.retired && (t.err != nil || t.lastID == math.MaxUint32 || !t.route.MayBegin()) {
		t.retire()
	}
	return !t.retired
}

func (t *trunk) retire() {
	t.retired = true
	t.noteIdle()
}

func (t *trunk) noteIdle() {
	switch {
	case len(t.streams) > 0 || t.conn == nil || t.err != nil:
	case !t.isClient():
		t.idler.Reset(serverLinger)
	case t.retired:
		t.idler.Reset(0)
	default:
		t.idler.Reset(clientLinger)
	}
}

func (t *trunk) onIdle() {
	t.mu.Lock()
	idle := len(t.streams) == 0
	t.retired = t.retired || idle
	t.mu.Unlock()
	if idle {
		_ = t.conn.Close()
	}
}
