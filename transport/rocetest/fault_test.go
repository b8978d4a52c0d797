package rocetest_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport/rocetest"
)

func post(t *testing.T, e *rocetest.End, wrs ...qp.SendWR) {
	t.Helper()
	if _, err := e.QP.PostSend(wrs...); err != nil {
		t.Fatal(err)
	}
}

func postRecv(t *testing.T, e *rocetest.End, sgl ...mr.Span) {
	t.Helper()
	if _, err := e.QP.PostRecv(qp.RecvWR{SGL: sgl}); err != nil {
		t.Fatal(err)
	}
}

func wantStatus(t *testing.T, c qp.Completion, want qp.Status) {
	t.Helper()
	if c.Status != want {
		t.Errorf("request %d ended with %v (%v), want %v", c.ID, c.Status, c.Err, want)
	}
}

func events(e *rocetest.End) (types []qp.EventType) {
	synctest.Wait()
	for len(e.Device.Events()) > 0 {
		types = append(types, (<-e.Device.Events()).Type)
	}
	return types
}

// peerEvents are what the peer raises when it refuses a request.
var peerEvents = map[qp.Status][]qp.EventType{
	qp.RemoteInvalidRequest: {qp.EventQPRequestError},
	qp.RemoteAccessError:    {qp.EventQPAccessError},
	qp.RemoteOperationError: {qp.EventQPFatal},
}

func TestFailNext(t *testing.T) {
	for status := range recipes {
		for _, after := range []bool{false, true} {
			t.Run(fmt.Sprintf("%v/after=%v", status, after), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) { failSecondOfThree(t, status, after) })
			})
		}
	}
}

func failSecondOfThree(t *testing.T, status qp.Status, after bool) {
	a, b := rocetest.NewNetwork(t, rocetest.Config{}).Pair(rocetest.EndConfig{QP: qp.Config{SignalAll: true}})
	postRecv(t, a)
	postRecv(t, b)
	a.Host.FailNext(rocetest.Fault{Status: status, After: after, If: func(r rocetest.WorkRequest) bool {
		return r == rocetest.WorkRequest{QPN: a.QP.QPN(), ID: 1, Op: qp.Write}
	}})
	copy(a.Buf, "abc")
	wrs := []qp.SendWR{write(a, b, 1), write(a, b, 2), write(a, b, 3)}
	wrs[1].ID, wrs[2].ID = 1, 2
	post(t, a, wrs...)

	wantStatus(t, a.NextSend(), qp.Success)
	failed := a.NextSend()
	wantStatus(t, failed, status)
	wantStatus(t, a.NextSend(), qp.Flushed)
	wantStatus(t, a.NextRecv(), qp.Flushed)
	if err, ok := errors.AsType[*qp.Error](failed.Err); !ok || err.Sent != after {
		t.Errorf("the error is %#v", failed.Err)
	}
	b.Region.Do(func(buf []byte) {
		if buf[0] != 'a' || (buf[1] == 'b') != after {
			t.Errorf("the peer has %q", buf[:3])
		}
	})
	if got, want := events(b), peerEvents[status]; !slices.Equal(got, want) {
		t.Errorf("the peer raised %v, want %v", got, want)
	}
	if peerEvents[status] != nil {
		wantStatus(t, b.NextRecv(), qp.Flushed)
	} else if b.QP.State() != qp.RTS {
		t.Errorf("the peer is in %v", b.QP.State())
	}
}

func TestFaultStrikesOnce(t *testing.T) {
	a, b := rocetest.Pair(t)
	c, d := a.Host.NewEnd(rocetest.EndConfig{}), b.Host.NewEnd(rocetest.EndConfig{})
	rocetest.Connect(c, d)
	a.Host.FailNext(rocetest.Fault{Status: qp.RemoteAccessError})
	if err := a.QP.Do(t.Context(), write(a, b, 8)); !errors.Is(err, qp.RemoteAccessError) {
		t.Errorf("got %v", err)
	}
	<-b.QP.Failed()
	copyAll(t, c, d)
}

// recipes bring each status about by its real cause, and docs/testing.md points
// users to them. The ends have no RNR retries.
var recipes = map[qp.Status]func(t *testing.T, a, b *rocetest.End) qp.Completion{
	qp.LocalLengthError: func(t *testing.T, a, b *rocetest.End) qp.Completion {
		postRecv(t, b, b.Region.Span(0, 4))
		post(t, a, qp.SendWR{Op: qp.Send, SGL: []mr.Span{a.Region.Span(0, 8)}})
		return b.NextRecv()
	},
	qp.LocalOperationError: func(t *testing.T, a, _ *rocetest.End) qp.Completion {
		post(t, a, qp.SendWR{Op: qp.LocalInvalidate, Invalidate: a.Region.Remote().Key})
		return a.NextSend()
	},
	qp.LocalProtectionError: func(t *testing.T, a, b *rocetest.End) qp.Completion {
		post(t, a, qp.SendWR{Op: qp.Write, SGL: []mr.Span{a.Region.Span(len(a.Buf), 8)}, Remote: b.Region.Remote()})
		return a.NextSend()
	},
	qp.Flushed: func(t *testing.T, a, _ *rocetest.End) qp.Completion {
		postRecv(t, a)
		a.QP.Fail(errors.New("on purpose"))
		return a.NextRecv()
	},
	qp.WindowBindError: func(t *testing.T, a, _ *rocetest.End) qp.Completion {
		window, err := a.PD.NewWindow(mr.Type2)
		if err != nil {
			t.Fatal(err)
		}
		post(t, a, qp.SendWR{Op: qp.BindWindow, Bind: new(window.Binding(a.Region.Span(len(a.Buf), 8), mr.RemoteRead))})
		return a.NextSend()
	},
	qp.BadResponse: func(t *testing.T, a, b *rocetest.End) qp.Completion {
		a.Host.FailNext(rocetest.Fault{Status: qp.BadResponse, After: true}) // a sound peer never causes it
		post(t, a, write(a, b, 8))
		return a.NextSend()
	},
	qp.LocalAccessError: func(t *testing.T, a, b *rocetest.End) qp.Completion {
		postRecv(t, b)
		wr := write(a, b, 8)
		wr.Op, wr.Remote.Key = qp.WriteImm, packet.RKeyFromUint32(^wr.Remote.Key.Uint32())
		post(t, a, wr)
		return b.NextRecv()
	},
	qp.RemoteInvalidRequest: func(t *testing.T, a, b *rocetest.End) qp.Completion {
		post(t, a, qp.SendWR{Op: qp.FetchAdd, SGL: []mr.Span{a.Region.Span(0, 8)}, Remote: b.Region.Remote().Slice(1, 8)})
		return a.NextSend()
	},
	qp.RemoteAccessError: func(t *testing.T, a, b *rocetest.End) qp.Completion {
		if err := b.Region.SetAccess(mr.LocalWrite); err != nil {
			t.Fatal(err)
		}
		post(t, a, write(a, b, 8))
		return a.NextSend()
	},
	qp.RemoteOperationError: func(t *testing.T, a, b *rocetest.End) qp.Completion {
		postRecv(t, b, b.Region.Span(len(b.Buf), 8))
		post(t, a, qp.SendWR{Op: qp.Send, SGL: []mr.Span{a.Region.Span(0, 8)}})
		return a.NextSend()
	},
	qp.RetryExceeded: func(t *testing.T, a, b *rocetest.End) qp.Completion {
		b.Host.Crash()
		post(t, a, write(a, b, 8))
		return a.NextSend()
	},
	qp.RNRRetryExceeded: func(t *testing.T, a, _ *rocetest.End) qp.Completion {
		post(t, a, qp.SendWR{Op: qp.Send})
		return a.NextSend()
	},
}

func TestRecipes(t *testing.T) {
	for status, recipe := range recipes {
		t.Run(status.String(), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				a, b := rocetest.NewNetwork(t, rocetest.Config{}).Pair(rocetest.EndConfig{Attr: qp.Attr{RNRRetries: new(0)}})
				wantStatus(t, recipe(t, a, b), status)
			})
		})
	}
}
