// Package capture records the packets of a device or a test network in a pcapng file, for Wireshark
// and "roce decode". It needs no privilege.
//
// A socket does not show IP and UDP headers, so the package rebuilds them for each record.
// Wireshark recognises RoCE (RDMA over UDP) only by its port, 4791. A packet with that port at
// neither end is therefore recorded as sent to 4791, with the true port in the record's comment.
// The packet's own checksum, the ICRC, covers the ports, so it is adjusted to match.
package capture

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/goroce/roce/packet"
)

// queueLimit bounds the bytes that wait to be written. The write that is under way may hold as many
// again.
const queueLimit = 16 << 20

// A Writer writes a capture in the background. It is safe for concurrent use.
type Writer struct {
	out  io.Writer
	file io.Closer // nil if out is the caller's
	wake chan struct{}
	done chan struct{}

	mu      sync.Mutex
	encoder encoder
	queue   []byte
	queued  uint64 // records in queue
	stats   Stats
	closed  bool
	err     error
}

// Stats counts the packets that a [Writer] was given. Those that still wait to
// be written are in neither count.
type Stats struct {
	_ struct{} // keyed literals only

	Written uint64
	Dropped uint64 // because the output was too slow, had failed or was closed
}

// Create starts a capture in the named file, replacing its contents. Packets hold memory keys and
// data, so the file is made readable only by its owner.
func Create(name string) (*Writer, error) {
	file, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, fmt.Errorf("capture: %w", err)
	}
	if err := claim(file); err != nil {
		return nil, fmt.Errorf("capture: %w", errors.Join(err, file.Close()))
	}
	return start(file, file), nil
}

// claim makes a file private, and only then empties it, since the file may have existed with wider
// permissions. It leaves pipes and devices alone.
func claim(file *os.File) error {
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return err
	}
	if err := file.Chmod(0o600); err != nil {
		return err
	}
	return file.Truncate(0)
}

// NewWriter starts a capture that goes to out, which [Writer.Close] leaves open.
func NewWriter(out io.Writer) *Writer { return start(out, nil) }

func start(out io.Writer, file io.Closer) *Writer {
	w := &Writer{out: out, file: file, wake: make(chan struct{}, 1), done: make(chan struct{})}
	w.queue = appendPreamble(nil)
	w.nudge()
	go w.drain()
	return w
}

// Record adds d to the capture; it is meant to be the Tap of a device or of a
// test network. It copies d's payload and never waits for the output: when too
// much is queued it drops the record and counts it.
func (w *Writer) Record(d packet.Datagram) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed || w.err != nil || len(w.queue) >= queueLimit {
		w.stats.Dropped++
		return
	}
	w.queue = w.encoder.appendPacket(w.queue, time.Now(), d)
	w.queued++
	w.nudge()
}

func (w *Writer) nudge() {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

func (w *Writer) drain() {
	defer close(w.done)
	var batch []byte
	for last := false; !last; {
		<-w.wake
		w.mu.Lock()
		batch, w.queue = w.queue, batch[:0]
		records, err := w.queued, w.err
		w.queued, last = 0, w.closed
		w.mu.Unlock()

		if err == nil && len(batch) > 0 {
			_, err = w.out.Write(batch)
		}
		if last && w.file != nil {
			err = errors.Join(err, w.file.Close())
		}
		w.settle(records, err)
	}
}

func (w *Writer) settle(records uint64, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err = err; err != nil {
		w.stats.Dropped += records
	} else {
		w.stats.Written += records
	}
}

// Stats returns the counts so far.
func (w *Writer) Stats() Stats {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.stats
}

// Close notes the number of dropped records in the capture, waits until all
// that is queued has been written, and returns the first error of the output.
// Close the device first, so that its last packets are recorded.
func (w *Writer) Close() error {
	w.mu.Lock()
	if !w.closed {
		w.closed = true
		w.queue = appendStatistics(w.queue, time.Now(), w.stats.Dropped)
		w.nudge()
	}
	w.mu.Unlock()
	<-w.done
	if w.err != nil {
		return fmt.Errorf("capture: %w", w.err)
	}
	return nil
}
