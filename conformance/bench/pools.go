//go:build linux

package main

import (
	"fmt"
	"io"
	"math/rand/v2"
	"os"

	"golang.org/x/sys/unix"

	"github.com/goroce/roce/transport/transfer"
)

// A poolKind is where a server keeps the data that clients fetch and store.
type poolKind int

const (
	inHeap poolKind = iota
	inMappedFile
	inFile
)

func newFile(size int) *os.File {
	file := must(os.CreateTemp("", "pool"))
	check(os.Remove(file.Name()))
	must(io.CopyN(file, rand.NewChaCha8([32]byte{}), int64(size)))
	return file
}

func newPool(kind poolKind, size int) (pool []byte) {
	if kind == inHeap {
		pool = make([]byte, size)
	} else {
		pool = must(unix.Mmap(int(newFile(size).Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
	}
	must(rand.NewChaCha8([32]byte{}).Read(pool))
	return pool
}

func servePool(kind poolKind, size int) {
	server := must(transfer.Listen(openDevice(0), ":0", transfer.ServerConfig{}))
	if kind == inFile {
		check(server.PublishStore("pool", newFile(size), int64(size), transfer.ReadWrite))
	} else {
		check(server.Publish("pool", newPool(kind, size), transfer.ReadWrite))
	}
	fmt.Println(server.Addr())
}

// openPool returns a client, and the maker of its operations on the server's pool.
func openPool(addr string, stores bool) (*transfer.Client, func(offset int64, buf []byte) transfer.Op) {
	client := transfer.NewClient(openDevice(0), transfer.ClientConfig{})
	segment := must(client.Open(background, addr, "pool"))
	if stores {
		return client, segment.Write
	}
	return client, segment.Read
}
