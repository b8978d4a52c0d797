//go:build linux

package main

import (
	"bufio"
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
	batchBlocks, poolSize = 256, 64 * mib

	// A TCP program would buffer its reads, and with TLS its writes too.
	bufferSize = 32 * kib
)

// A blockMix is a kind of batch, whose blocks have any length from least to most.
type blockMix struct {
	name        string
	least, most int
	link        int // its MTU
	sealed      bool
	memory      poolKind // the server's
	target      target
}

var blockMixes = []blockMix{
	{name: "100-400k", least: 100 * kib, most: 400 * kib, link: 1500, target: atLeast(1)},
	{name: "16-32k", least: 16000, most: 32000, link: 1500, target: atLeast(0.9)},
	{name: "2-32k", least: 2000, most: 32000, link: 1500, target: atLeast(0.8)},
	{name: "4k", least: 4 * kib, most: 4 * kib, link: 1500, target: atLeast(0.8)},
	{name: "2500", least: 2500, most: 2500, link: 1500, target: atLeast(0.8)},
	{name: "500", least: 500, most: 500, link: 1500, target: atLeast(0.9)},
	{name: "64-1000", least: 64, most: 1000, link: 1500, target: atLeast(0.9)},
	{name: "100-400k-sealed", least: 100 * kib, most: 400 * kib, link: 1500, sealed: true, target: atLeast(1.2)},
	{name: "2-6k-sealed", least: 2000, most: 6000, link: 1500, sealed: true, target: atLeast(1)},
	{name: "100-400k-jumbo", least: 100 * kib, most: 400 * kib, link: 9000},
	{name: "2-32k-jumbo", least: 2000, most: 32000, link: 9000},
	{name: "2-32k-mapped", least: 2000, most: 32000, link: 1500, memory: inMappedFile},
}

// A block is where one lies in a pool.
type block struct{ Offset, Length uint32 }

func (b block) in(pool []byte) []byte { return pool[b.Offset:][:b.Length] }

func (m blockMix) poolSize() int { return max(poolSize, batchBlocks*m.most) }

// timeBatches runs batches whose blocks do not overlap, and returns their goodput.
func (m blockMix) timeBatches(run func(local, remote []block)) float64 {
	choose, share := rand.New(rand.NewPCG(1, 2)), max(poolSize/batchBlocks, m.most)
	local, remote := make([]block, batchBlocks), make([]block, batchBlocks)
	start, bytes := time.Now(), 0
	for time.Since(start) < *span {
		for i, j := range choose.Perm(batchBlocks) {
			n := m.least + choose.IntN(m.most-m.least+1)
			local[i] = block{uint32(i*share + choose.IntN(share-n+1)), uint32(n)}
			remote[i] = block{uint32(j*share + choose.IntN(share-n+1)), uint32(n)}
			bytes += n
		}
		run(local, remote)
	}
	return float64(bytes) * 8 / float64(time.Since(start))
}

var directions = []string{"fetch", "store"}

func blockTrials() (trials []trial) {
	for _, m := range blockMixes {
		for _, direction := range directions {
			name, stores := direction+"-"+m.name, direction == "store"
			ours, theirs := m.overTransfer(name, stores), m.overTCP("tcp-"+name, stores)
			if m.sealed {
				ours = sealed(name, ours)
			}
			trials = append(trials, trial{bench: ours, setting: overVeth(m.link)}, trial{bench: theirs, setting: overVeth(m.link)})
		}
	}
	return trials
}

func blockRows() (rows []row) {
	for _, m := range blockMixes {
		for _, direction := range directions {
			name := direction + "-" + m.name
			rows = append(rows, ratio(name, fmt.Sprintf("%d to %d bytes, MTU %d", m.least, m.most, m.link), "tcp-"+name, m.target))
		}
	}
	return rows
}

func (m blockMix) overTransfer(name string, stores bool) bench {
	return bench{name, gbits, func() { servePool(m.memory, m.poolSize()) }, func(addr string) float64 {
		pool, ops := newPool(inHeap, m.poolSize()), make([]transfer.Op, batchBlocks)
		client, op := openPool(addr, stores)
		return m.timeBatches(func(local, remote []block) {
			for i := range ops {
				ops[i] = op(int64(remote[i].Offset), local[i].in(pool))
			}
			check(client.Submit(background, ops...).Wait())
		})
	}}
}

// overTCP sends a batch's list of blocks in one write. The blocks then follow in one vectored write,
// and each is read into its place.
func (m blockMix) overTCP(name string, stores bool) bench {
	n := tcpNetwork
	if m.sealed {
		n = tlsNetwork
	}
	serve := func() {
		pool, list := newPool(m.memory, m.poolSize()), make([]block, batchBlocks)
		for c := newBlockConn(must(n.announce().Accept())); c.readList(list); {
			c.move(!stores, pool, list)
			if stores {
				must(c.Write([]byte{0}))
			}
		}
	}
	return bench{name, gbits, serve, func(addr string) float64 {
		pool := newPool(inHeap, m.poolSize())
		c := newBlockConn(n.dial(addr))
		return m.timeBatches(func(local, remote []block) {
			c.writeList(remote)
			if c.move(stores, pool, local); stores {
				must(c.in.ReadByte())
			}
		})
	}}
}

type blockConn struct {
	net.Conn
	in     *bufio.Reader
	out    *bufio.Writer
	list   [8 * batchBlocks]byte
	blocks [batchBlocks][]byte
}

func newBlockConn(c net.Conn) *blockConn {
	return &blockConn{Conn: c, in: bufio.NewReaderSize(c, bufferSize), out: bufio.NewWriterSize(c, bufferSize)}
}

func (c *blockConn) writeList(list []block) {
	for i, b := range list {
		binary.BigEndian.PutUint32(c.list[8*i:], b.Offset)
		binary.BigEndian.PutUint32(c.list[8*i+4:], b.Length)
	}
	must(c.Write(c.list[:]))
}

func (c *blockConn) readList(list []block) bool {
	_, err := io.ReadFull(c.in, c.list[:])
	for i := range list {
		list[i] = block{binary.BigEndian.Uint32(c.list[8*i:]), binary.BigEndian.Uint32(c.list[8*i+4:])}
	}
	return err == nil
}

func (c *blockConn) move(sends bool, pool []byte, list []block) {
	blocks := net.Buffers(c.blocks[:0])
	for _, b := range list {
		if sends {
			blocks = append(blocks, b.in(pool))
		} else {
			must(io.ReadFull(c.in, b.in(pool)))
		}
	}
	if _, vectored := c.Conn.(*net.TCPConn); vectored {
		must(blocks.WriteTo(c.Conn))
		return
	}
	must(blocks.WriteTo(c.out))
	check(c.out.Flush())
}
