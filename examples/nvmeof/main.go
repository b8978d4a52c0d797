// Command nvmeof serves a file as an NVMe over Fabrics disk that Linux can attach over RDMA.
//
//	nvmeof --listen IP:4420 --nqn NAME FILE
//
// In NVMe's terms, this program is the target, the machine that attaches the disk is the host, and the disk
// is a namespace. An NQN (NVMe qualified name) identifies a target or a host. A host opens one admin queue
// for control commands and several I/O queues. Each command travels in a message called a capsule, which may
// also hold the command's data. The target answers each command with a completion.
//
// Each queue is an RDMA connection, whose local end is called a queue pair. The target uses three RDMA
// operations. A SEND delivers a message into a receive, which is a buffer that the other side has posted
// (queued) in advance. A READ or a WRITE accesses the host's memory directly, with an address and a key that
// the host puts in the command. The device reports each filled receive on a completion queue (CQ), which is
// not the same thing as NVMe's queue of that name.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"os/signal"
	"syscall"

	"github.com/goroce/roce/transport"
)

func main() {
	var listen netip.AddrPort
	flag.TextVar(&listen, "listen", listen, "the `IP:PORT` to serve; hosts expect port 4420")
	nqn := flag.String("nqn", "", "the subsystem's NVMe qualified `name`")
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: nvmeof --listen IP:4420 --nqn NAME FILE")
		flag.PrintDefaults()
	}
	flag.Parse()
	if !listen.IsValid() || *nqn == "" || flag.NArg() != 1 {
		flag.Usage()
		os.Exit(2)
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, listen, *nqn, flag.Arg(0))
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "nvmeof:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, listen netip.AddrPort, nqn, path string) error {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	size, err := file.Seek(0, io.SeekEnd) // unlike Stat, right for a block device too
	if err != nil {
		return err
	}
	t, err := newTarget(nqn, file, size, slog.Default())
	if err != nil {
		return err
	}

	dev, err := transport.Open(transport.Config{Addr: listen.Addr().String()})
	if err != nil {
		return err
	}
	defer dev.Close()
	ln, err := dev.Listen(listen.String())
	if err != nil {
		return err
	}
	slog.Info("serving", "addr", ln.Addr(), "nqn", nqn, "blocks", t.namespace.blocks)
	return errors.Join(t.serve(ctx, dev, ln), file.Sync())
}
