package rocetest

import (
	"net/netip"
	"testing"

	"github.com/goroce/roce/transport"
)

// ConnPair returns the two ends of a connection, on two hosts of a perfect network.
func ConnPair(t testing.TB) (dialed, accepted *transport.Conn) {
	t.Helper()
	n := NewNetwork(t, Config{})
	return ConnectDevices(t, n.NewHost().Open(transport.Config{}), n.NewHost().Open(transport.Config{}), transport.ConnConfig{})
}

// ConnectDevices returns the two ends of a new connection from one device to the
// first address of another, both with the settings in cfg. They are closed
// when the test ends.
func ConnectDevices(t testing.TB, from, to *transport.Device, cfg transport.ConnConfig) (dialed, accepted *transport.Conn) {
	t.Helper()
	l, err := to.ListenWith(":0", transport.ListenConfig{Conn: cfg})
	if err != nil {
		t.Fatalf("rocetest: %v", err)
	}
	defer l.Close()
	addr := l.Addr()
	for _, entry := range to.GIDs() { // a wildcard would mean the dialling host
		addr.Device = netip.AddrPortFrom(entry.GID.Addr(), addr.Device.Port())
		break
	}
	acceptErr := make(chan error, 1)
	go func() {
		var err error
		accepted, err = l.Accept(t.Context())
		acceptErr <- err
	}()
	if dialed, err = from.DialWith(t.Context(), addr.String(), cfg); err == nil {
		t.Cleanup(func() { _ = dialed.Close() })
		err = <-acceptErr
	}
	if err != nil {
		t.Fatalf("rocetest: %v", err)
	}
	t.Cleanup(func() { _ = accepted.Close() })
	return dialed, accepted
}
