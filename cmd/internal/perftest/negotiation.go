package perftest

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"

	"github.com/goroce/roce/qp"
)

// A negotiation is the record of 320 bytes in which perftest 6.28 states its options. That version gives up
// unless the peer's options are the same.
type negotiation struct {
	Method, Connection, Verb, Bandwidth, FetchAdd, Timed, MiB uint32
	_                                                         uint32
	Size, Iters                                               uint64
	Encrypts, QueuePairs, Seconds, CM                         uint32
	_                                                         uint32 // named for --write_with_imm, but always 0
	NoReorder                                                 uint32
	Signs                                                     uint32
	_                                                         uint32

	// The rest is struct ibv_device_attr, in the sender's byte order, and a mask of Mellanox's.
	_         [144]byte
	MostReads [4]byte
	_         [84 + 8]byte
}

func flag(on bool) uint32 {
	if on {
		return 1
	}
	return 0
}

// negotiation returns the record for a run whose largest message has size bytes.
func (c Config) negotiation(size, mostReads int) negotiation {
	const send, write, read, atomic = 0, 2, 4, 5 // send and write with an immediate are 1 and 3
	n := negotiation{
		Method: flag(c.AllSizes) + 2*flag(c.Infinite), Connection: uint32(c.Type - qp.RC), Verb: read,
		Bandwidth: flag(!c.Test.Latency()), FetchAdd: flag(c.Test.Atomic() && !c.CompareSwap),
		Timed: flag(c.Duration > 0 || c.Infinite), MiB: flag(!c.Gbits), Size: uint64(size),
		QueuePairs: uint32(c.QueuePairs), Seconds: uint32(math.Ceil(c.period().Seconds())), CM: flag(c.overCM()),
		NoReorder: flag(c.NoReorder),
	}
	switch {
	case c.Test.sends():
		n.Verb = send + flag(c.WithImm)
	case c.Test.writes():
		n.Verb = write + flag(c.WithImm)
	case c.Test.Atomic():
		n.Verb = atomic
	}
	if c.Duration == 0 {
		n.Iters = uint64(c.Iters)
	}
	binary.NativeEndian.PutUint32(n.MostReads[:], uint32(mostReads))
	return n
}

// conflict names the first option in which two records differ.
func (n negotiation) conflict(theirs negotiation) error {
	for _, option := range []struct {
		name    string
		differs bool
	}{
		{"the test, or its immediate,", n.Verb != theirs.Verb || n.Bandwidth != theirs.Bandwidth},
		{"-a or --run_infinitely", n.Method != theirs.Method},
		{"-c", n.Connection != theirs.Connection},
		{"-A", n.FetchAdd != theirs.FetchAdd},
		{"-D", n.Timed != theirs.Timed || n.Seconds != theirs.Seconds},
		{"--report_gbits", n.MiB != theirs.MiB},
		{"-s", n.Size != theirs.Size},
		{"-n", n.Iters != theirs.Iters},
		{"-q", n.QueuePairs != theirs.QueuePairs},
		{"--no_enhanced_reorder", n.NoReorder != theirs.NoReorder},
		{"--aes_xts or --sig_offload", n.Encrypts != theirs.Encrypts || n.Signs != theirs.Signs},
	} {
		if option.differs {
			return fmt.Errorf("%s differs at the peer, and perftest %v demands the same at both ends", option.name, negotiatingVersion)
		}
	}
	return nil
}

func (s *Side) negotiate(ctx context.Context) error {
	ours := s.Config.negotiation(s.sizes[len(s.sizes)-1], s.dev.Info().Limits.ReadDepth)
	theirs, err := swapValue(ctx, s, ours)
	if err != nil {
		return err
	}
	return ours.conflict(theirs)
}
