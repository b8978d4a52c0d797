package main

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
	"github.com/goroce/roce/transport/transfer"
)

const loopback = "127.0.0.1:0"

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestCopy(t *testing.T) {
	for _, size := range []int{0, 1, chunkSize, 2*chunkSize + 7} {
		data := make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{}).Read(data)
		from, to := filepath.Join(t.TempDir(), "from"), filepath.Join(t.TempDir(), "to")
		check(t, os.WriteFile(from, data, 0o600))

		r, w := io.Pipe()
		go func() { w.CloseWithError(run(t.Context(), loopback, []string{"receive", to}, w, io.Discard)) }()
		receiver := bufio.NewReader(r)
		addr, err := receiver.ReadString('\n')
		check(t, err)
		var sender, progress strings.Builder
		check(t, run(t.Context(), loopback, []string{"send", strings.TrimSpace(addr), from}, &sender, &progress))
		received, err := io.ReadAll(receiver)
		check(t, err)

		copied, err := os.ReadFile(to)
		check(t, err)
		want := fmt.Sprintf("sha256 %x\n", sha256.Sum256(data))
		if !bytes.Equal(copied, data) || sender.String() != want || string(received) != want {
			t.Errorf("%d bytes became %d, with %q and %q", size, len(copied), &sender, received)
		}
		if size > 0 && !strings.Contains(progress.String(), "100%") {
			t.Errorf("the progress bar shows %q", &progress)
		}
		if err := run(t.Context(), loopback, []string{"receive", to}, io.Discard, io.Discard); !errors.Is(err, os.ErrExist) {
			t.Errorf("receiving over a file gave %v", err)
		}
	}
}

func TestWrongChecksum(t *testing.T) {
	network, to := rocetest.NewNetwork(t, rocetest.Config{}), filepath.Join(t.TempDir(), "to")
	host := network.NewHost()
	dev, printed := host.Open(transport.Config{Addr: host.Addr().String()}), make(lines, 1)
	received := make(chan error)
	go func() {
		_, err := receive(t.Context(), dev, to, printed)
		received <- err
	}()
	client := transfer.NewClient(network.NewHost().Open(transport.Config{}), transfer.ClientConfig{})
	defer client.Close()
	seg, err := client.Open(t.Context(), strings.TrimSpace(<-printed), "file")
	check(t, err)
	sent := client.Submit(t.Context(), seg.Notice(make([]byte, sha256.Size))).Wait()
	if err := <-received; !errors.Is(err, errChecksum) || !errors.Is(sent, transfer.ErrRejected) {
		t.Errorf("the receiver has %v, and the sender %v", err, sent)
	}
	if _, err := os.Stat(to); err == nil {
		t.Error("the wrong file was kept")
	}
}

type lines chan string

func (l lines) Write(p []byte) (int, error) {
	l <- string(p)
	return len(p), nil
}
