package transport

import (
	"crypto/tls"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/goroce/roce/packet"
)

const (
	defaultSocketBuffer = 4 << 20
	defaultPoll         = 50 * time.Microsecond
)

// A Config says how to open a device. The zero Config serves every address of
// the host on the standard UDP port.
type Config struct {
	_ struct{} // keyed literals only

	// Addr is IP[:UDPPORT], such as "10.0.0.1", "fd00::1" or "[fd00::1]:5000".
	// No port means 4791, and ":0" picks a free one. No IP address, or "::", means
	// every address, and "0.0.0.0" every IPv4 address.
	Addr string

	// TLS makes the device authenticate its peers, encrypt every packet, and accept no unencrypted
	// ones. The one config serves for both roles. The device verifies a server that it dials
	// against ServerName, or else against the host that is dialled, and verifies its clients as
	// ClientAuth says. The config must not be changed afterwards. See docs/security.md.
	TLS *tls.Config

	// Key turns on encryption without certificates, in place of TLS. It is 32 random bytes that all
	// peers share. Any peer that has the key is trusted.
	Key []byte

	// Logger is told of address changes, failed queue pairs and dropped packets. Drops are logged
	// at most once a second for each reason. By default nothing is logged. It may be called within
	// the program's own calls that post or wait, so it must not take a lock that is held around those.
	Logger *zap.Logger

	// SocketBuffer is the socket buffer size to ask for, in each direction; default 4 MiB. The size
	// that the system grants also bounds the bytes in flight to each peer.
	SocketBuffer int

	// Poll is how long after traffic a socket is polled before its goroutine parks, which trades
	// processor time for latency; default 50 µs, and 0 never polls. After a batch of packets that
	// took long to handle, polling lasts up to 20 times as long, and after a short write on a stream
	// twice as long. If polling keeps finding nothing, the device polls less often. A goroutine that
	// waits for the device, and is the only one with work, polls in its place, for twice as long.
	Poll *time.Duration

	// Queues is how many sockets the device reads at its UDP port, each with a goroutine, and how
	// many UDP source ports its RC queue pairs are spread over; at most 64. The default is half of
	// GOMAXPROCS, from 1 to 8, and 1 with Portable. Only on Linux does a device read several
	// sockets.
	Queues int

	// Portable makes the device move one datagram per system call, through the standard library, as
	// it does on systems other than Linux.
	Portable bool

	// NoGSO turns off segmentation offload, so that each datagram is built singly. It is for a
	// network driver that splits large sends wrongly. System calls are still batched, and the
	// kernel still joins arriving datagrams (GRO).
	NoGSO bool

	// Limits bound the device's resources; each zero field has its default.
	Limits Limits

	// Tap is shown every packet that is received, and every packet just before it is sent, so it
	// never sees an answer before the request. Package capture writes the packets to a file. With
	// encryption, Tap sees the plaintext packets. OnDrop is told of every packet that is dropped or
	// refused.
	//
	// Both are called on the data path, from many goroutines at once. They must not block, call
	// into the device or its queue pairs, or keep the payload. As for the Logger, the goroutine
	// may be one of the program's own.
	Tap    func(packet.Datagram)
	OnDrop func(packet.Drop)

	// AcceptBadICRC makes the device use packets whose checksum (the ICRC) is wrong, though it
	// still counts them as dropped. It is for bringing up hardware, and lets damaged data into
	// memory.
	AcceptBadICRC bool

	// NoExtensions keeps the device to standard RoCEv2, even with peers that have this module's
	// extensions. The device then neither asks a peer which extensions it has, nor answers such
	// questions. See docs/internals/extensions.md.
	NoExtensions bool

	// FailFast has a dial fail at once, as TCP's does, if the network reports that the peer's UDP
	// port is closed or its host unreachable, or a local firewall refuses. By default it keeps
	// trying, so that a client can start before its server. Only Linux sees the network's
	// reports, and not with Portable.
	FailFast bool
}

// Limits bound what a device hands out. Going beyond one is an error that
// matches [ErrLimit], unless its field says otherwise.
//
//nolint:revive // QPs is the plural of QP
type Limits struct {
	QPs                int // default 65,536
	Regions            int // regions and windows together; default 262,144
	QueueDepth         int // requests in one queue; default 32,768
	CQSize             int // completions in one CQ; default 1,048,576
	SGEs               int // entries in one scatter/gather list; default 32
	Inline             int // bytes in one inline request; default 1,024
	ReadDepth          int // READs and atomics outstanding each way on one QP; default 128
	PendingConnections int // requests not yet accepted; default 1,024

	// ReceiveMemory is how many bytes of packets may wait for their queue pairs to handle them;
	// default 64 MiB. One queue pair may use an eighth of it, and less once it is half full. Further
	// packets are dropped and counted. A queue pair that holds none always takes one batch of up to
	// 64 KiB, so those that are stalled stop no other.
	ReceiveMemory int

	// UnreadMemory is how many received bytes all Conns and streams together may hold for Recv and
	// Read; default 512 MiB. Beyond this limit their senders wait, and nothing is lost. Each Conn
	// may always hold one message, and each stream 512 KiB, so a connection that is being read
	// never stalls. The default does not apply to a connection whose own settings say how much it
	// may hold: a RecvDepth, a MaxMessage above 1 MiB, or a stream's Window.
	UnreadMemory int
}

// parseDeviceAddr parses [Config.Addr].
func parseDeviceAddr(s string) (netip.AddrPort, error) {
	host, port := s, uint64(packet.Port)
	if i := strings.LastIndexByte(s, ':'); i >= 0 && (strings.Count(s, ":") == 1 || strings.HasSuffix(s[:i], "]")) {
		var err error
		if port, err = strconv.ParseUint(s[i+1:], 10, 16); err != nil {
			return netip.AddrPort{}, fmt.Errorf("%q is not a UDP port", s[i+1:])
		}
		host = s[:i]
	}
	if inner, ok := strings.CutPrefix(host, "["); ok && strings.HasSuffix(inner, "]") {
		host = inner[:len(inner)-1]
	}
	ip := netip.IPv6Unspecified()
	if host != "" {
		var err error
		if ip, err = netip.ParseAddr(host); err != nil || ip.Unmap().IsMulticast() {
			return netip.AddrPort{}, fmt.Errorf("%q is not a unicast IP address", host)
		}
	}
	return netip.AddrPortFrom(ip.Unmap(), uint16(port)), nil
}
