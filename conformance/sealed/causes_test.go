package sealed

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goroce/roce/internal/simnet"
	"github.com/goroce/roce/transport"
)

func TestALinkThatIsTooSmallIsNamed(t *testing.T) {
	for link, cause := range map[simnet.Faults]string{{MTU: 1000}: "the link is too small", {HiddenMTU: 1000}: "a link on the path may be too small"} {
		inWorld(t, func(t *testing.T, w *world) {
			server, client := w.open(keyed(1)), w.open(keyed(1))
			w.SetFaults(w.hosts[1], w.hosts[0], link)
			acceptAll(server)
			ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
			defer cancel()
			if _, err := client.Dial(ctx, "10.0.0.1:1"); !errors.Is(err, transport.ErrUnreachable) || !strings.Contains(fmt.Sprint(err), cause) {
				t.Errorf("got %v, want it to say %q", err, cause)
			}
		})
	}
}

func TestAChainThatIsTooLongIsNamed(t *testing.T) {
	for end, cause := range []string{"at the peer, ", ": the "} {
		inWorld(t, func(t *testing.T, w *world) {
			ca := newAuthority()
			ends := []transport.Config{ca.device("10.0.0.1"), ca.device("10.0.0.2")}
			chain := &ends[end].TLS.Certificates[0].Certificate
			*chain = append(*chain, slices.Repeat([][]byte{ca.cert.Raw}, 200)...)
			server, client := w.open(ends[0]), w.open(ends[1])
			acceptAll(server)
			_, err := client.Dial(t.Context(), "10.0.0.1:1")
			if text := fmt.Sprint(err); !errors.Is(err, transport.ErrEncryption) || !strings.Contains(text, cause) || !strings.Contains(text, "certificate") {
				t.Errorf("with the chain at end %d: %v", end, err)
			}
		})
	}
}
