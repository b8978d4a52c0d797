//go:build linux

package main

import (
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"time"

	"github.com/goroce/roce/transport/transfer"
)

// These trials move one batch after another. A batch is 256 blocks, at random places in a larger pool of
// memory at each end. A batch that stores blocks ends when the server has confirmed it.
const (
	blockSize, batchBlocks, poolBlocks = 64 * kib, 256, 1024
)

// A placement is where a block is at each end.
type placement struct{ local, remote int }

func newPool() []byte {
	pool := make([]byte, poolBlocks*blockSize)
	must(rand.NewChaCha8([32]byte{}).Read(pool))
	return pool
}

func timeBatches(run func([]placement)) float64 {
	choose, batch := rand.New(rand.NewPCG(1, 2)), make([]placement, batchBlocks)
	start, batches := time.Now(), 0
	for ; time.Since(start) < *span; batches++ {
		local, remote := choose.Perm(poolBlocks), choose.Perm(poolBlocks)
		for i := range batch {
			batch[i] = placement{local[i] * blockSize, remote[i] * blockSize}
		}
		run(batch)
	}
	return float64(batches) * batchBlocks * blockSize * 8 / float64(time.Since(start))
}

func transferTrials() []trial {
	return plain(ourBlocks("transfer-write", true), ourBlocks("transfer-read", false), tcpBlocks("tcp-blocks-write", true), tcpBlocks("tcp-blocks-read", false))
}

func ourBlocks(name string, stores bool) bench {
	serve := func() {
		server := must(transfer.Listen(openDevice(0), ":0", transfer.ServerConfig{}))
		check(server.Publish("pool", newPool(), transfer.ReadWrite))
		fmt.Println(server.Addr())
	}
	return bench{name, gbits, serve, func(addr string) float64 {
		client, pool := transfer.NewClient(openDevice(0), transfer.ClientConfig{}), newPool()
		segment, ops := must(client.Open(background, addr, "pool")), make([]transfer.Op, batchBlocks)
		op := segment.Read
		if stores {
			op = segment.Write
		}
		return timeBatches(func(batch []placement) {
			for i, p := range batch {
				ops[i] = op(int64(p.remote), pool[p.local:][:blockSize])
			}
			check(client.Submit(background, ops...).Wait())
		})
	}}
}

// tcpBlocks sends a batch's offsets in one write. The blocks then follow in one vectored write,
// and are each read straight into their place.
func tcpBlocks(name string, stores bool) bench {
	move := func(c net.Conn, sends bool, pool []byte, offsets []uint32) {
		var blocks net.Buffers
		for _, at := range offsets {
			if block := pool[at:][:blockSize]; sends {
				blocks = append(blocks, block)
			} else {
				must(io.ReadFull(c, block))
			}
		}
		must(blocks.WriteTo(c))
	}
	serve := func() {
		l, pool, offsets := must(net.Listen("tcp", ownAddr())), newPool(), make([]uint32, batchBlocks)
		fmt.Println(l.Addr())
		for c := must(l.Accept()); binary.Read(c, binary.BigEndian, offsets) == nil; {
			move(c, !stores, pool, offsets)
			must(c.Write([]byte{0}))
		}
	}
	return bench{name, gbits, serve, func(addr string) float64 {
		c, pool := must(net.Dial("tcp", addr)), newPool()
		local, remote := make([]uint32, batchBlocks), make([]uint32, batchBlocks)
		return timeBatches(func(batch []placement) {
			for i, p := range batch {
				local[i], remote[i] = uint32(p.local), uint32(p.remote)
			}
			check(binary.Write(c, binary.BigEndian, remote))
			move(c, stores, pool, local)
			must(io.ReadFull(c, make([]byte, 1)))
		})
	}}
}
