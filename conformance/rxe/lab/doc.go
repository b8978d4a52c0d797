// Package lab gives this project's tests a real peer to talk to: rdma_rxe (rxe for short), the software RoCE
// driver of Linux. A lab is one or two guests, which are Debian kernels in QEMU, on a bridge in a private
// network namespace. The package is test equipment, and its API may change.
//
// A lab needs root on Debian 12 for amd64, so tests skip unless ROCE_RXE=1 asks for a lab. With that set, a
// lab that does not come up is a failure:
//
//	sudo conformance/rxe/lab/rxe-lab deps
//	sudo env PATH="$PATH" ROCE_RXE=1 go test -count=1 ./conformance/rxe/...
//
// # Writing a test
//
// [Main] boots one lab for a package and runs the test binary inside its
// namespace, so that tests can open devices on [Lab.Host]'s addresses:
//
//	func TestMain(m *testing.M) { lab.Main(m, lab.Options{}) }
//
//	func TestPingpong(t *testing.T) {
//		l := lab.Shared(t)
//		roce := l.Build(t, "github.com/goroce/roce/cmd/roce")
//		server := l.Guest.Start(t, "ibv_rc_pingpong", "-g", lab.GIDIndex(l.Guest.IPv4))
//		server.WaitTCP(18515)
//		l.Nobody.Run(t, roce, "pingpong", l.Guest.IPv4.String())
//		server.Wait()
//	}
//
// rxe sends only to UDP port 4791, so tests that share a lab take turns. A test
// that needs other options boots its own lab with [New], and reaches it through
// commands alone.
//
// A lab and its commands end with the process that started them, even after a
// panic, a time-out or SIGKILL.
//
// # Guests
//
// The link MTU is 9000, so a RoCE packet can carry its largest payload, 4096 bytes. The RDMA device is rxe0,
// on eth0. A guest sees this machine's files at the same paths, read-only, except for /run. It can write to
// [Lab.Dir], which both sides see, and to its own $TMPDIR. Commands run as root in the caller's directory,
// with empty stdin and without the caller's environment; modprobe works. Commands reach the guest over TCP
// port 7700, without authentication, so whatever runs in the namespace can read this machine's files as root.
package lab
