package transfer_test

import (
	"net/netip"
	"reflect"
	"testing"
	"testing/synctest"

	"github.com/goroce/roce/mr"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/transfer"
)

func TestStatsCountEachNameAndClient(t *testing.T) {
	type (
		names   = map[string]transfer.Usage
		clients = map[netip.Addr]transfer.Usage
	)
	usage := func(read, written, opened uint64, open int) transfer.Usage {
		return transfer.Usage{Traffic: mr.Traffic{BytesRead: read, BytesWritten: written}, Opened: opened, Open: open}
	}
	inWorld(t, rocetest.Config{}, func(w *world) {
		s := w.newSite(3<<20, transfer.ServerConfig{Find: func(transfer.Peer, string) (transfer.Offer, error) {
			return transfer.Offer{Data: make([]byte, 100), Access: transfer.ReadOnly}, nil
		}})
		want := func(when string, total transfer.Usage, byName names, byClient clients) {
			w.Helper()
			synctest.Wait()
			if got, want := s.Stats(), (transfer.ServerStats{Total: total, Names: byName, Clients: byClient}); !reflect.DeepEqual(got, want) {
				w.Errorf("%s:\n got %+v\nwant %+v", when, got, want)
			}
		}
		const long = 2<<20 + 77
		addr, m, found := w.host.Addr(), w.open(s, "m"), w.open(s, "found")
		must(m.ReadAt(make([]byte, long), 5))
		must(m.WriteAt(make([]byte, 9001), 3))
		must(found.ReadAt(make([]byte, 10), 0))
		all := usage(long+10, 9001, 2, 2)
		want("while open", all, names{"m": usage(long, 9001, 1, 1), "found": usage(10, 0, 1, 1)}, clients{addr: all})

		s.Revoke("m", nil)
		s.Revoke("found", nil)
		must(w.open(s, "m").ReadAt(make([]byte, 1), 0))
		all = usage(long+11, 9001, 3, 1)
		want("after revoking", all, names{"m": usage(long+1, 9001, 2, 1)}, clients{addr: all})

		must(0, w.client.Close())
		all.Open = 0
		want("without the client", all, names{"m": usage(long+1, 9001, 2, 0)}, clients{})

		s.Withdraw("m")
		want("after withdrawing", all, names{}, clients{})
	})
}
