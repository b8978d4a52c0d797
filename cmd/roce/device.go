package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/capture"
)

// deviceFlags are the flags that every network command has.
type deviceFlags struct {
	bind         string
	socketBuffer int
	pcap         string
	log          bool

	logger *zap.Logger // one for all the command's devices, so that their lines do not mix
}

func (f *deviceFlags) register(cmd *cobra.Command) {
	f.registerSocket(cmd)
	cmd.Flags().StringVar(&f.pcap, "pcap", "", "record every packet in `FILE`, as pcapng")
	cmd.Flags().BoolVar(&f.log, "log", false, "log dropped packets and other events on standard error")
}

// registerSocket adds only the flags that matter without traffic.
func (f *deviceFlags) registerSocket(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.bind, "bind", "",
		"local `IP[:UDPPORT]` (default: every address for a server, the one that reaches it for a client)")
	cmd.Flags().IntVar(&f.socketBuffer, "socket-buffer", 0, "ask for socket buffers of this many `BYTES` (default 4 MiB)")
}

// config returns what the flags say of a device, but for its capture.
func (f *deviceFlags) config(cmd *cobra.Command) transport.Config {
	if f.log && f.logger == nil {
		encoder := zapcore.NewConsoleEncoder(zap.NewDevelopmentEncoderConfig())
		f.logger = zap.New(zapcore.NewCore(encoder, zapcore.Lock(zapcore.AddSync(cmd.ErrOrStderr())), zap.DebugLevel))
	}
	return transport.Config{Addr: f.bind, SocketBuffer: f.socketBuffer, Logger: f.logger}
}

// use opens a device, runs do with it, and closes it. A client names the host of
// its server, and a server passes "".
func (f *deviceFlags) use(cmd *cobra.Command, server string, do func(*transport.Device) error) (err error) {
	if f.socketBuffer < 0 {
		return fmt.Errorf("--socket-buffer %d is negative", f.socketBuffer)
	}
	cfg := f.config(cmd)
	if f.pcap != "" {
		w, createErr := capture.Create(f.pcap)
		if createErr != nil {
			return createErr
		}
		cfg.Tap = w.Record
		defer func() { err = errors.Join(err, closeCapture(cmd, w)) }()
	}
	var dev *transport.Device
	var displaced bool
	if server == "" {
		dev, err = transport.Open(cfg)
	} else {
		dev, displaced, err = openClient(cmd.Context(), cfg, server)
	}
	if err != nil {
		return err
	}
	if err = do(dev); err != nil && displaced {
		err = fmt.Errorf("%w (UDP port %d was taken here, and rxe and NICs answer to no other)", err, packet.Port)
	}
	return errors.Join(err, dev.Close())
}

func closeCapture(cmd *cobra.Command, w *capture.Writer) error {
	err := w.Close()
	if s := w.Stats(); err == nil && s.Dropped > 0 {
		fmt.Fprintf(cmd.ErrOrStderr(), "note: the disk was too slow for %d of %d packets, which the capture lacks\n",
			s.Dropped, s.Dropped+s.Written)
	}
	return err
}

// openClient fills in what cfg.Addr leaves out. It reports whether it had to give
// up the standard port, which a server on another host may insist on.
func openClient(ctx context.Context, cfg transport.Config, server string) (dev *transport.Device, displaced bool, err error) {
	source, peer, err := routeTo(ctx, server)
	if err != nil {
		return nil, false, err
	}
	// A server at our own address needs the standard port, even if it has yet to start.
	if cfg.Addr = cmp.Or(cfg.Addr, source.String()); cfg.Addr == peer.String() {
		cfg.Addr = onFreePort(cfg.Addr)
	}
	dev, displaced, err = openPreferringStandardPort(cfg)
	return dev, displaced && source != peer && !peer.IsLoopback(), err
}

// openPreferringStandardPort falls back to a free port, unless cfg names one.
func openPreferringStandardPort(cfg transport.Config) (dev *transport.Device, displaced bool, err error) {
	dev, err = transport.Open(cfg)
	if displaced = errors.Is(err, transport.ErrPortTaken) && !hasPort(cfg.Addr); displaced {
		cfg.Addr = onFreePort(cfg.Addr)
		dev, err = transport.Open(cfg)
	}
	return dev, displaced, err
}

func hasPort(bind string) bool {
	_, _, err := net.SplitHostPort(bind)
	return err == nil
}

func onFreePort(ip string) string { return net.JoinHostPort(unbracket(ip), "0") }

func unbracket(host string) string { return strings.TrimSuffix(strings.TrimPrefix(host, "["), "]") }

// resolve returns the addresses of host, those of IPv4 first.
func resolve(ctx context.Context, host string) ([]netip.Addr, error) {
	if ip, err := netip.ParseAddr(unbracket(host)); err == nil {
		return []netip.Addr{ip.Unmap()}, nil
	}
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	for i := range ips {
		ips[i] = ips[i].Unmap()
	}
	slices.SortStableFunc(ips, func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() })
	return ips, err
}

// routeTo returns the first address of host that has a route, and the local
// address on that route.
func routeTo(ctx context.Context, host string) (source, peer netip.Addr, err error) {
	ips, err := resolve(ctx, host)
	for _, peer = range ips {
		var probe *net.UDPConn // connecting it sends nothing
		if probe, err = net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(peer, packet.Port))); err == nil {
			return probe.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap(), peer, probe.Close()
		}
	}
	return source, peer, fmt.Errorf("cannot reach %s: %w", host, err)
}
