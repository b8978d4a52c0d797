package main

import (
	"crypto/tls"
	"errors"
	"fmt"
	"time"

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
	noExtensions bool
	key          keyFile
	noGSO        bool

	// The commands for files set these.
	tls      *tls.Config
	failFast bool

	// The stock tools' flags set these.
	sleeps                bool // the device never polls
	ipv6GID, linkLocalGID bool // see [deviceFlags.chooseSource]

	logger *zap.Logger // one for all the command's devices, so that their lines do not mix
}

func (f *deviceFlags) register(cmd *cobra.Command) {
	f.registerSocket(cmd)
	cmd.Flags().StringVar(&f.pcap, "pcap", "", "record every packet in `FILE`, as pcapng")
	cmd.Flags().BoolVar(&f.log, "log", false, "log dropped packets and other events on standard error")
	cmd.Flags().Var(&f.key, "key-file", "encrypt, and trust only peers that have the 32 random bytes in `FILE`")
	cmd.Flags().BoolVar(&f.noExtensions, "no-extensions", false, "speak only standard RoCEv2, even to another roce")
}

// registerSocket adds only the flags that matter without traffic.
func (f *deviceFlags) registerSocket(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.bind, "bind", "",
		"local `IP[:UDPPORT]` (default: every address for a server, the one that reaches it for a client)")
	cmd.Flags().BoolVar(&f.noGSO, "no-gso", false, "build each datagram singly, for a driver that splits large sends wrongly")
	cmd.Flags().IntVar(&f.socketBuffer, "socket-buffer", 0, "ask for socket buffers of this many `BYTES` (default 4 MiB)")
}

// config returns the device settings that the flags ask for. The caller adds the capture of --pcap.
func (f *deviceFlags) config(cmd *cobra.Command) transport.Config {
	if f.log && f.logger == nil {
		encoder := zapcore.NewConsoleEncoder(zap.NewDevelopmentEncoderConfig())
		f.logger = zap.New(zapcore.NewCore(encoder, zapcore.Lock(zapcore.AddSync(cmd.ErrOrStderr())), zap.DebugLevel))
	}
	cfg := transport.Config{Addr: f.bind, SocketBuffer: f.socketBuffer, Logger: f.logger, NoExtensions: f.noExtensions, Key: f.key, NoGSO: f.noGSO}
	cfg.TLS, cfg.FailFast = f.tls, f.failFast
	if f.sleeps {
		cfg.Poll = new(time.Duration)
	}
	return cfg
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
		dev, displaced, err = f.openClient(cmd.Context(), cfg, server)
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
