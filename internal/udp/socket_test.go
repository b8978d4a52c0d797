package udp

import (
	"errors"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/goroce/roce/internal/link"
)

func TestDelivery(t *testing.T) {
	for family, addr := range map[string]string{"IPv4": "127.0.0.1:0", "IPv6": "[::1]:0"} {
		t.Run(family, func(t *testing.T) {
			eachMode(t, func(t *testing.T, opts link.Options) {
				a, z := listen(t, addr, opts), listen(t, addr, opts)
				for _, shape := range []struct{ size, total int }{
					{64, 64}, {4096, 20}, {1040, 3*1040 + 20}, {4112, 15 * 4112},
					{32, link.MaxSegments * 32}, {32, (link.MaxSegments + 6) * 32}, {4112, 16 * 4112},
				} {
					b := batch(a.addr, z.addr, shape.size, shape.total)
					must(t, a.Send(b))
					batches := z.expect(b)
					segmented := a.Info().GSO && b.Len() > 1 && b.Len() <= link.MaxSegments && len(b.Buf) <= link.MaxBytes
					if b.Counted != segmented || segmented && z.Info().GRO && batches != 1 {
						t.Errorf("%+v: counted %v and in %d batches; segmented should be %v", shape, b.Counted, batches, segmented)
					}
				}
			})
		})
	}
}

func TestInfo(t *testing.T) {
	eachMode(t, func(t *testing.T, opts link.Options) {
		opts.Buffer = 96 << 10 // within every system's default limit
		got := open(t, "127.0.0.1:0", opts).Info()
		batched := runtime.GOOS == "linux" && !opts.Portable
		want := link.Info{
			Addr: netip.AddrPortFrom(ip("127.0.0.1"), got.Addr.Port()), ReceiveBuffer: opts.Buffer, SendBuffer: opts.Buffer,
			Batched: batched, GSO: batched && !opts.NoGSO, GRO: batched && !opts.NoGRO,
		}
		if got != want || got.Addr.Port() == 0 {
			t.Errorf("got %+v, want %+v", got, want)
		}
	})
}

func TestEmptyDatagramIsHandedOn(t *testing.T) {
	eachMode(t, func(t *testing.T, opts link.Options) {
		a, z := open(t, "127.0.0.1:0", link.Options{Portable: true}), listen(t, "127.0.0.1:0", opts)
		_, err := a.conn.WriteToUDPAddrPort(nil, z.addr)
		must(t, err)
		if got := await(t, z.arrivals); got.Len() != 0 || got.Src != a.addr || got.Dst != z.addr {
			t.Errorf("got %d datagrams on %+v, want an empty batch", got.Len(), got.Envelope)
		}
		b := batch(a.addr, z.addr, 64, 64)
		must(t, a.Send(b))
		z.expect(b)
	})
}

func TestDeclinedBufferIsReused(t *testing.T) {
	eachMode(t, func(t *testing.T, opts link.Options) {
		a, z := open(t, "127.0.0.1:0", opts), open(t, "127.0.0.1:0", opts)
		buffers := make(map[*link.Batch]bool)
		z.serve(func(b *link.Batch) bool {
			buffers[b] = true
			return !z.queue(b.Clone(0, len(b.Buf)))
		})
		for size := 100; size > 20; size-- {
			b := batch(a.addr, z.addr, size, size)
			must(t, a.Send(b))
			z.expect(b)
		}
		if len(buffers) > 4 {
			t.Errorf("read into %d buffers", len(buffers))
		}
	})
}

func TestBadArguments(t *testing.T) {
	eachMode(t, func(t *testing.T, opts link.Options) {
		a := open(t, "127.0.0.1:0", opts)
		at := func(s string) netip.AddrPort { return netip.AddrPortFrom(ip(s), a.addr.Port()) }
		for what, c := range map[string]struct {
			b    *link.Batch
			want error
		}{
			"nothing":        {batch(a.addr, a.addr, 0, 0), nil},
			"no destination": {batch(a.addr, netip.AddrPort{}, 64, 64), link.ErrNoRoute},
			"other family":   {batch(a.addr, at("::1"), 64, 64), link.ErrNoRoute},
			"port 0":         {batch(a.addr, netip.AddrPortFrom(a.addr.Addr(), 0), 64, 64), link.ErrNoRoute},
			"no source":      {batch(netip.AddrPort{}, a.addr, 64, 64), link.ErrNoSource},
			"other source":   {batch(at("127.0.0.2"), a.addr, 64, 64), link.ErrNoSource},
			"beyond UDP":     {batch(a.addr, a.addr, 65508, 65508), link.ErrTooLarge},
		} {
			wantError(t, what, a.Send(c.b), c.want)
		}
		_, err := Network{}.Listen(a.addr, opts)
		wantError(t, "listen twice", err, link.ErrAddrInUse)
		_, err = Network{}.Listen(netip.AddrPort{}, opts)
		wantError(t, "listen on nothing", err, link.ErrNoSource)
		wantError(t, "join a host", a.Join(a.addr.Addr(), a.addr.Addr()), errNotGroup)
		wantError(t, "leave unjoined", a.Leave(ip("239.1.1.1"), a.addr.Addr()), errNotJoined)
	})
}

func TestConcurrentSendersStayApart(t *testing.T) {
	eachMode(t, func(t *testing.T, opts link.Options) {
		a := open(t, "127.0.0.1:0", opts)
		for range 20 {
			t.Run("round", func(t *testing.T) {
				var senders sync.WaitGroup
				sent := make(map[*peer]*link.Batch)
				for i := range 8 {
					z := listen(t, "127.0.0.1:0", opts)
					sent[z] = batch(a.addr, z.addr, 100+i, 1000)
				}
				for _, b := range sent {
					senders.Go(func() { wantError(t, "send", a.Send(b), nil) })
				}
				senders.Wait()
				for z, b := range sent {
					z.expect(b)
				}
			})
		}
	})
}

func TestCloseUnderSenders(t *testing.T) {
	eachMode(t, func(t *testing.T, opts link.Options) {
		a, busy := open(t, "127.0.0.1:0", opts), make(chan struct{})
		arrived := sync.OnceFunc(func() { close(busy) })
		a.serve(func(*link.Batch) bool { arrived(); return false })
		var senders sync.WaitGroup
		for range 4 {
			senders.Go(func() {
				b := batch(a.addr, a.addr, 64, 256)
				err := a.Send(b)
				for ; err == nil || errors.Is(err, link.ErrSendFull); runtime.Gosched() {
					err = a.Send(b)
				}
				wantError(t, "send", err, net.ErrClosed)
			})
		}
		await(t, busy)
		must(t, a.Close())
		senders.Wait()
		wantError(t, "close twice", a.Close(), net.ErrClosed)
		wantError(t, "join", a.Join(ip("239.1.1.1"), a.addr.Addr()), net.ErrClosed)
	})
}

func TestALatePortableSendGoesIfThereIsRoom(t *testing.T) {
	a := listen(t, "127.0.0.1:0", link.Options{Buffer: 1 << 20, Portable: true})
	b := batch(a.addr, a.addr, 100, 1000)
	b.SetICRC(false)
	must(t, a.writeAll(time.Now().Add(-time.Second), b, nil, a.addr))
	a.expect(b)
}
