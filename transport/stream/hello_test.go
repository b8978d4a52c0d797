package stream_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"reflect"
	"strings"
	"testing"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/stream"
)

// hello returns a hello without its lanes.
func hello(version byte, window uint32) []byte {
	return binary.BigEndian.AppendUint32(append([]byte{'S', 'T', 'R', 'M', version}, make([]byte, 15)...), window)
}

// withLanes completes a hello with a bulk lane of some number.
func withLanes(hello []byte, qpn uint32) []byte {
	return binary.BigEndian.AppendUint32(append(hello, make([]byte, 24)...), qpn)
}

func TestBadHello(t *testing.T) {
	for name, tt := range map[string]struct {
		data  []byte
		cause string
	}{
		"none":            {nil, "not a stream's hello"},
		"version 0":       {withLanes(hello(0, 8192), 5), "not a stream's hello"},
		"version 1":       {hello(1, 8192), "speaks only version 1"},
		"no window":       {withLanes(hello(2, 0), 5), "window of 0"},
		"a huge window":   {withLanes(hello(2, 1<<30+1), 5), "window of 1073741825"},
		"no bulk lane":    {hello(2, 8192), "queue pair"},
		"a multicast QPN": {withLanes(hello(2, 8192), 1<<24-1), "queue pair"},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				cfg := transport.ConnConfig{PrivateData: tt.data}
				_, err := w.client.DialWith(t.Context(), listen(t, w.server, stream.Config{}).Addr().String(), cfg)
				if rejection, ok := errors.AsType[*transport.RejectError](err); !ok || !bytes.HasPrefix(rejection.PrivateData, []byte("STRM\x02")) {
					t.Errorf("got %v, want a rejection with the version", err)
				}
				wantCause(t, dialReplier(t, w, tt.data), stream.ErrProtocol, tt.cause)
			})
		})
	}
}

func TestALaterVersionIsOfferedButNotImposed(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		later := withLanes(hello(3, 8192), 5)
		c, err := w.client.DialWith(t.Context(), listen(t, w.server, stream.Config{}).Addr().String(), transport.ConnConfig{PrivateData: later})
		check(t, err)
		defer c.Close()
		if reply := c.Info().PrivateData; !bytes.HasPrefix(reply, []byte("STRM\x02")) {
			t.Errorf("the reply's hello is %x", reply)
		}
		wantCause(t, dialReplier(t, w, later), stream.ErrProtocol, "version 3")
	})
}

func TestLimitsWithoutRoomForATrunkAreNamed(t *testing.T) {
	least := transport.Limits{QPs: 2, Regions: 2, SGEs: 2, QueueDepth: 128}
	for _, name := range []string{"QPs", "Regions", "SGEs", "QueueDepth"} {
		simulate(t, func(t *testing.T, w *world) {
			limits := least
			limit := reflect.ValueOf(&limits).Elem().FieldByName(name)
			limit.SetInt(limit.Int() - 1)
			dev := w.NewHost().Open(transport.Config{Addr: "10.0.0.3", Limits: limits})
			_, err := stream.Listen(dev, ":0")
			wantCause(t, err, transport.ErrLimit, "Limits."+name)
			_, err = stream.Dial(t.Context(), dev, listen(t, w.server, stream.Config{}).Addr().String())
			wantCause(t, err, transport.ErrLimit, "Limits."+name)
		})
	}
	simulate(t, func(t *testing.T, w *world) {
		open := func(addr string) *transport.Device {
			return w.NewHost(addr).Open(transport.Config{Addr: addr, Limits: least})
		}
		a, b := pipe(t, open("10.0.0.3"), open("10.0.0.4"), stream.Config{})
		data := noise(1 << 20)
		write(t, a, data)
		check(t, a.CloseWrite())
		wantAll(t, b, data, nil)
	})
}

func TestFullServerDoesNotBlameTheHello(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		server := w.NewHost().Open(transport.Config{Addr: "10.0.0.3", Limits: transport.Limits{QPs: 3}})
		pipe(t, w.server, server, stream.Config{})
		_, err := stream.Dial(t.Context(), w.client, listen(t, server, stream.Config{}).Addr().String())
		if rejection, ok := errors.AsType[*transport.RejectError](err); !ok || rejection.PrivateData[0] != 0 || !errors.Is(err, transport.ErrFull) {
			t.Errorf("got %#v", rejection)
		}
		if stats := server.Stats(); stats.QPs != 2 || stats.Regions != 2 {
			t.Errorf("the server is left with %d queue pairs and %d regions, want those of one trunk", stats.QPs, stats.Regions)
		}
	})
}

func wantCause(t *testing.T, err, kind error, cause string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), cause) {
		t.Errorf("got %v, want %v with %q", err, kind, cause)
	}
}

// dialReplier dials a listener that replies with the given private data.
func dialReplier(t *testing.T, w *world, data []byte) error {
	ln, err := w.server.ListenWith(":0", transport.ListenConfig{Conn: transport.ConnConfig{PrivateData: data}})
	check(t, err)
	defer ln.Close()
	go func() {
		if c, err := ln.Accept(t.Context()); err == nil {
			c.Close()
		}
	}()
	_, err = stream.Dial(t.Context(), w.client, ln.Addr().String())
	return err
}
