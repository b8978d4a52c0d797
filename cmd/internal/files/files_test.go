package files

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/transfer"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// withServers calls f with a client of so many servers, which all serve one new directory.
func withServers(t *testing.T, n int, f func(_ *testing.T, _ *server, _ *transfer.Client, addrs []string)) {
	s := &server{root: must(os.OpenRoot(t.TempDir())), writable: true}
	defer s.root.Close()
	synctest.Test(t, func(t *testing.T) {
		network := rocetest.NewNetwork(t, rocetest.Config{})
		var addrs []string
		for range n {
			host := network.NewHost()
			dev := host.Open(transport.Config{Addr: host.Addr().String()})
			server := must(transfer.Listen(dev, ":1", transfer.ServerConfig{Find: s.find, OnNotice: s.commit}))
			defer server.Close()
			addrs = append(addrs, server.Addr().String())
		}
		client := transfer.NewClient(network.NewHost().Open(transport.Config{}), transfer.ClientConfig{})
		defer client.Close()
		f(t, s, client, addrs)
	})
}

// onceOpen calls f when a copy has opened both of its files.
func onceOpen(f func()) Progress {
	return func(int64) func(int) {
		f()
		return func(int) {}
	}
}

func TestGetFailsIfTheFileChangesInPlace(t *testing.T) {
	const size = 1 << 20
	for servers := 1; servers <= 2; servers++ {
		for _, newSize := range []int{0, size / 2, size, 2 * size} {
			withServers(t, servers, func(t *testing.T, s *server, client *transfer.Client, addrs []string) {
				must(0, s.root.WriteFile("file", make([]byte, size), 0o600))
				must(0, s.root.Chtimes("file", time.Time{}, time.Unix(1, 0)))
				here := t.TempDir()
				_, err := Get(t.Context(), client, addrs, "file", filepath.Join(here, "file"), onceOpen(func() {
					must(0, s.root.WriteFile("file", make([]byte, newSize), 0o600))
				}))
				if left := must(os.ReadDir(here)); err == nil || !strings.Contains(err.Error(), "has changed") || len(left) > 0 {
					t.Errorf("at %d servers, to %d bytes: %v, and it leaves %v", servers, newSize, err, left)
				}
			})
		}
	}
}

func TestPutNamesWhyAServerCannotWrite(t *testing.T) {
	withServers(t, 1, func(t *testing.T, s *server, client *transfer.Client, addrs []string) {
		path := filepath.Join(t.TempDir(), "file")
		must(0, os.WriteFile(path, make([]byte, 2*chunkBytes), 0o600))
		_, err := Put(t.Context(), client, addrs, path, "file", onceOpen(func() {
			for _, u := range s.uploads.Range {
				must(0, u.(*upload).Close()) // which makes its writes fail, as a full disk does
			}
		}))
		if err == nil || !strings.Contains(err.Error(), os.ErrClosed.Error()) || strings.Contains(err.Error(), "notice") {
			t.Errorf("the error is %v", err)
		}
		time.Sleep(time.Second)
		if left := must(os.ReadDir(s.root.Name())); len(left) > 0 {
			t.Errorf("it leaves %v", left)
		}
	})
}
