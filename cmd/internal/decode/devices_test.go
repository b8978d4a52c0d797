package decode

import (
	"bytes"
	"errors"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/capture"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/stream"
)

// This file decodes what devices have captured themselves.

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func verdictsIn(file io.Reader, ports ...uint16) map[Verdict]int {
	verdicts := make(map[Verdict]int)
	must(Read(file, ports, func(r *Record) error { verdicts[r.ICRC]++; return nil }))
	return verdicts
}

func TestACaptureShowsTranslatedPackets(t *testing.T) {
	var file bytes.Buffer
	w := capture.NewWriter(&file)
	synctest.Test(t, func(t *testing.T) {
		n := rocetest.NewNetwork(t, rocetest.Config{Link: rocetest.Link{Delay: time.Millisecond}})
		server, clientHost := n.NewHost().Open(transport.Config{Addr: ":5000", Tap: w.Record}), n.NewHost()
		clientHost.Masquerade("203.0.113.1")
		l := must(stream.Listen(server, ":7471"))
		conn := must(stream.Dial(t.Context(), clientHost.Open(transport.Config{}), "10.0.0.1+5000:7471"))
		served := must(l.Accept())
		must(served.Write([]byte("hello")))
		must(io.CopyN(conn, conn, 5))
		must(io.CopyN(io.Discard, served, 5))
	})
	must(0, w.Close())
	if verdicts := verdictsIn(&file, packet.Port); verdicts[Translated] < 10 || verdicts[Bad] != 2 { // the probe and the request, as they have arrived
		t.Errorf("got %v", verdicts)
	}
}

func TestCapturesInsideAndOutside(t *testing.T) {
	var files [2]bytes.Buffer
	inside, outside := capture.NewWriter(&files[0]), capture.NewWriter(&files[1])
	var sawSecret atomic.Bool
	synctest.Test(t, func(t *testing.T) {
		n, keyed := rocetest.NewNetwork(t, rocetest.Config{Tap: outside.Record}), transport.Config{Key: bytes.Repeat([]byte{1}, 32)}
		tapped := keyed
		tapped.Tap = func(d packet.Datagram) {
			inside.Record(d)
			sawSecret.CompareAndSwap(false, !d.Outbound && bytes.Contains(d.Payload, []byte("secret")))
		}
		a, b := rocetest.ConnectDevices(t, n.NewHost().Open(keyed), n.NewHost().Open(tapped), transport.ConnConfig{})
		must(0, a.Send(t.Context(), []byte("secret")))
		must(b.Recv(t.Context(), nil))
	})
	must(0, errors.Join(inside.Close(), outside.Close()))
	for i, want := range []Verdict{Good, Encrypted} {
		if verdicts := verdictsIn(&files[i]); len(verdicts) != 1 || verdicts[want] < 7 || !sawSecret.Load() {
			t.Errorf("want all %v, got %v", want, verdicts)
		}
	}
}
