package pingpong

import (
	"context"
	"encoding/hex"
	"fmt"
	"regexp"
	"strconv"
	"time"

	"github.com/goroce/roce/cmd/internal/handshake"
	"github.com/goroce/roce/gid"
	"github.com/goroce/roce/packet"
	"github.com/goroce/roce/qp"
)

const (
	recordLen  = 52
	srqRecords = 256 // ibv_srq_pingpong sends this many, however many queue pairs it has
	done       = "done\x00"
)

var recordSyntax = regexp.MustCompile(`^([[:xdigit:]]{4}):([[:xdigit:]]{6}):([[:xdigit:]]{6}):([[:xdigit:]]{32})\x00$`)

// A record describes one queue pair: its address (lid and gid), its number, and its first packet sequence
// number. The zero record fills an unused place.
type record struct {
	lid uint16
	qpn packet.QPN
	psn packet.PSN
	gid gid.GID
}

func (r record) encode() []byte {
	return fmt.Appendf(nil, "%04x:%06x:%06x:%x\x00", r.lid, uint32(r.qpn), uint32(r.psn), r.gid[:])
}

func parseRecord(b []byte) (r record, err error) {
	fields := recordSyntax.FindSubmatch(b)
	if fields == nil {
		return r, fmt.Errorf("the peer is no pingpong: it sent %.24q", b)
	}
	number := func(i int) uint64 {
		n, _ := strconv.ParseUint(string(fields[i]), 16, 24)
		return n
	}
	r = record{lid: uint16(number(1)), qpn: packet.QPN(number(2)), psn: packet.PSN(number(3))}
	_, err = hex.Decode(r.gid[:], fields[4])
	return r, err
}

func writeEndpoints(ctx context.Context, conn *handshake.Conn, endpoints []qp.Endpoint, records int) error {
	var all []byte
	for i := range records {
		var r record
		if i < len(endpoints) {
			e := endpoints[i]
			r = record{handshake.LID(e.Addr.Port()), e.QPN, e.PSN, gid.FromAddr(e.Addr.Addr())}
		}
		all = append(all, r.encode()...)
	}
	return conn.Write(ctx, all)
}

// readEndpoints reads the peer's records, and leaves out the unused ones. On success it returns at least one
// endpoint.
func readEndpoints(ctx context.Context, conn *handshake.Conn, records int, timeout time.Duration) (endpoints []qp.Endpoint, _ error) {
	b := make([]byte, recordLen)
	for i := range records {
		if err := conn.Read(ctx, b, timeout); err != nil {
			return nil, err
		}
		r, err := parseRecord(b)
		if err != nil {
			return nil, err
		}
		if i > 0 && r.qpn == 0 {
			continue
		}
		addr, err := handshake.PeerAddr(conn.LocalIP(), r.gid, r.lid)
		if err != nil {
			return nil, err
		}
		endpoints = append(endpoints, qp.Endpoint{Addr: addr, QPN: r.qpn, PSN: r.psn})
	}
	return endpoints, nil
}
