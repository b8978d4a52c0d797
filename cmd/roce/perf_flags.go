package main

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/goroce/roce/cmd/internal/handshake"
	"github.com/goroce/roce/packet/mad"
	"github.com/goroce/roce/qp"
)

// This file has perftest's flags, under their own short and long names.

// perfFlags holds the flags that need translating before they become part of a perftest.Config.
type perfFlags struct {
	connection, atomic   string
	trafficClass         uint8
	timeoutCode, retries uint8
	gapMicros            uint32
	rate                 float64
	rateUnits, rateType  string
	group, payloadFile   string
	sourceIP, link       string
	pkeyIndex            int
	ipv6Addr             bool
	version              bool
	linger               seconds
}

func (p *perfCommand) register(cmd *cobra.Command) {
	flags := cmd.Flags()
	p.registerWork(flags)
	p.registerPosting(flags)
	p.registerPath(flags)
	p.output.register(flags)
	p.device.register(cmd)
	takeStockFlags(cmd, []ignoredFlag{
		{"CPU-freq", "F", false, "times come from the system's clock"},
		{"ib-dev", "d", true, becauseOneDevice},
		{"gid-index", "x", true, becauseOneDevice},
		{"ib-port", "i", true, becauseOneDevice},
		{"sl", "S", true, becauseNoVLAN},
		{"vector", "X", true, "there are no interrupts"},
		{"odp", "", false, becauseNoPinning},
		{"use_hugepages", "", false, becauseNoPinning},
		{"mr_per_qp", "", false, "each queue pair has a region in any case"},
		{"use_old_post_send", "", false, becauseOnePost},
		{"no_lock", "", false, becauseOnePost},
		{"disable_dynamic_polling", "", false, "polling is not dynamic in any case"},
		{"disable_pcie_relaxed", "", false, "no data crosses PCIe out of order"},
		{"disable_numa", "", false, "the process is bound to no node in any case"},
		{"data_validation_debug", "", false, "a failed check names its byte in any case"},
	}...)
}

func (p *perfCommand) registerWork(flags *pflag.FlagSet) {
	c := &p.cfg
	flags.VarP((*byteCount)(&c.Size), "size", "s", "`SIZE` of a message in bytes, or with K or M")
	flags.BoolVarP(&c.AllSizes, "all", "a", false, "run every power of two from 2 bytes to 8 MiB")
	flags.IntVarP(&c.Iters, "iters", "n", c.Iters, "messages for each queue pair, `ITERS`")
	flags.VarP((*seconds)(&c.Duration), "duration", "D", "run for this many `SECONDS` instead")
	flags.VarP((*seconds)(&c.Margin), "margin", "f", "with -D, leave these `SECONDS` at each end out of the figures")
	flags.BoolVar(&c.Infinite, "run_infinitely", false, "run until Ctrl-C, and report every -D seconds (default 5)")
	flags.BoolVarP(&c.Bidirectional, "bidirectional", "b", false, "send both ways, and report the sum (bandwidth tests)")
	flags.BoolVar(&c.Reversed, "reversed", false, "have the server make the requests")
	flags.IntVarP(&c.QueuePairs, "qp", "q", c.QueuePairs, "`NUMBER` of queue pairs (bandwidth tests)")
	flags.StringVarP(&p.connection, "connection", "c", "RC", "`TYPE` of queue pair: RC, UC or UD")
	flags.BoolVar(&c.Verify, "verify", false, "check every message (needs roce perf at both ends)")
	flags.BoolVar(&c.Verify, "data_validation", false, "the same as --verify")
	flags.BoolVar(&c.Gbits, "report_gbits", false, "report Gbit/s instead of MiB/s")
	flags.StringVar(&p.payloadFile, "payload_file_path", "", "fill messages with the 32-bit words in `FILE`, written as 0xaaaaaaaa,0xbbbbbbbb")
	flags.Var(&p.linger, "wait_destroy", "keep the queue pairs for these `SECONDS` after the run")
	flags.BoolVarP(&p.version, "version", "V", false, "print the version")
	switch verb, _, _ := strings.Cut(string(c.Test), "_"); verb {
	case "atomic":
		flags.StringVarP(&p.atomic, "atomic_type", "A", p.atomic, "`OPERATION`: FETCH_AND_ADD or CMP_AND_SWAP")
	case "send":
		flags.BoolVarP(&c.Multicast, "mcg", "g", false, "send over UD to a multicast group that the peer joins")
		flags.StringVarP(&p.group, "MGID", "M", "", "that `GROUP`: an IP address, or 16 numbers with colons")
		fallthrough
	case "write":
		flags.BoolVar(&c.WithImm, verb+"_with_imm", false, "give each message an immediate")
	}
}

func (p *perfCommand) registerPosting(flags *pflag.FlagSet) {
	c := &p.cfg
	flags.IntVarP(&c.Depth, "tx-depth", "t", c.Depth, "`DEPTH` of each send queue")
	flags.IntVarP(&c.RecvDepth, "rx-depth", "r", 0, "`NUMBER` of receives that are kept posted (default 512)")
	flags.IntVarP(&c.Outstanding, "outs", "o", 0, "`NUMBER` of outstanding READs or atomics (default: what the peer can serve)")
	flags.IntVarP(&c.Inline, "inline_size", "I", 0, "copy messages of up to this `SIZE` as they are posted")
	flags.IntVarP(&c.PostList, "post_list", "l", 0, "post this `NUMBER` of requests in each call")
	flags.IntVar(&c.RecvPostList, "recv_post_list", 0, "post this `NUMBER` of receives in each call")
	flags.IntVarP(&c.SignalEvery, "cq-mod", "Q", 0, "ask for one completion in this `NUMBER` of requests")
	flags.IntVar(&c.PollBatch, "cqe_poll", 0, "take up to this `NUMBER` of completions at once (default 256)")
	flags.BoolVar(&c.SRQ, "use-srq", false, "post receives to a shared queue")
	flags.BoolVar(&c.WarmUp, "perform_warm_up", false, "make a send queue's worth of WRITEs, READs or atomics before the clock starts")
	flags.BoolVar(&c.NoReorder, "no_enhanced_reorder", false, "tell perftest 6.28 so; data is placed in order in any case")
	flags.BoolVarP(&p.device.sleeps, "events", "e", false, "sleep between packets, instead of polling")
	flags.Uint32Var(&p.gapMicros, "latency_gap", 0, "have the client wait these `MICROSECONDS` in each round")
	flags.Float64Var(&p.rate, "rate_limit", 0, "post at this `RATE` at most")
	flags.StringVar(&p.rateUnits, "rate_units", "g", "its `UNIT`: g for Gbit/s, M for MiB/s, or p for messages a second")
	flags.StringVar(&p.rateType, "rate_limit_type", "SW", "`TYPE` SW, HW or PP; all are done in software")
	flags.IntVar(&c.Limit.Burst, "burst_size", 0, "under that limit, post this `NUMBER` of requests together")
}

func (p *perfCommand) registerPath(flags *pflag.FlagSet) {
	c := &p.cfg
	flags.Uint16VarP(&p.port, "port", "p", handshake.DefaultPort, "the server's `TCPPORT`, or with -R its service port")
	flags.IntVarP(&c.MTU, "mtu", "m", 0, "path `MTU` (default: the largest that both links allow)")
	flags.BoolVarP(&c.CM, "rdma_cm", "R", false, "connect through the RDMA connection manager, with no TCP")
	flags.BoolVarP(&c.CMRecords, "comm_rdma_cm", "z", false, "use that only to exchange addresses")
	flags.Uint8Var(&p.trafficClass, "tclass", 0, "traffic `CLASS`: the DSCP times 4, plus 2 for ECN")
	flags.Uint8VarP(&p.trafficClass, "tos", "T", 0, "the same `CLASS`")
	flags.Uint8VarP(&c.Attr.HopLimit, "hop_limit", "L", 0, "IP time to live, in `HOPS`")
	flags.Uint8VarP(&p.timeoutCode, "qp-timeout", "u", 0, "time out after 4 µs times 2 to this `POWER`, or with 0 never (default 18)")
	flags.Uint8Var(&p.retries, "retry_count", 7, "`NUMBER` of retries")
	flags.BoolVar(&p.device.ipv6GID, "ipv6", false, "run RDMA over the IPv6 address of the interface that reaches the server")
	flags.BoolVar(&p.ipv6Addr, "ipv6-addr", false, "take the server's IPv6 address")
	flags.StringVar(&p.sourceIP, "bind_source_ip", "", "the same `IP` as --bind")
	flags.StringVar(&p.sourceIP, "source_ip", "", "the same `IP`, as perftest 4.5 calls it")
	flags.BoolVar(&c.CMRecords, "com_rdma_cm", false, "-z, as perftest 4.5 calls it")
	flags.StringVar(&p.link, "force-link", "Ethernet", "`TYPE` of link, which must be Ethernet")
	flags.IntVar(&p.pkeyIndex, "pkey_index", 0, "`INDEX` of the partition, which must be 0")
}

// settle moves the flags that need translating into the config, and checks it.
func (p *perfCommand) settle(flags *pflag.FlagSet) error {
	const longest = 1e6 * time.Second
	c, types := &p.cfg, map[string]qp.Type{"RC": qp.RC, "UC": qp.UC, "UD": qp.UD}
	if c.Type = types[strings.ToUpper(p.connection)]; c.Multicast {
		c.Type = qp.UD
	}
	c.CompareSwap, c.Gap = p.atomic == "CMP_AND_SWAP", time.Duration(p.gapMicros)*time.Microsecond
	c.KeepSamples = p.output.histogram || p.output.unsorted
	if !flags.Changed("tx-depth") {
		c.Depth = max(c.Depth, c.PostList)
	}
	p.device.bind = cmp.Or(p.device.bind, p.sourceIP)
	p.device.ipv6GID = p.device.ipv6GID && !c.CM && !c.CMRecords // with -R or -z, the server's address decides
	switch {
	case c.Type == 0:
		return fmt.Errorf("-c %s is not supported: choose RC, UC or UD", p.connection)
	case !c.CompareSwap && p.atomic != "FETCH_AND_ADD":
		return fmt.Errorf("-A %s is not FETCH_AND_ADD or CMP_AND_SWAP", p.atomic)
	case flags.Changed("duration") && (c.Duration < time.Millisecond || c.Duration > longest):
		return fmt.Errorf("-D %v is not from 0.001 to %d seconds", c.Duration.Seconds(), longest/time.Second)
	case !strings.EqualFold(p.link, "Ethernet"):
		return fmt.Errorf("--force-link %s is not supported: RoCE runs on Ethernet", p.link)
	case p.pkeyIndex != 0:
		return fmt.Errorf("--pkey_index %d is not supported: there is only the default partition", p.pkeyIndex)
	}
	return cmp.Or(p.settleAttr(flags), p.settleRate(flags), p.settleGroup(), p.readPayload(), p.output.check(c.Test), c.Validate())
}

func (p *perfCommand) settleAttr(flags *pflag.FlagSet) error {
	const ecnBits = 3
	attr := &p.cfg.Attr
	if p.timeoutCode > 31 || p.retries > 7 {
		return errors.New("-u runs from 0 to 31, and --retry_count from 0 to 7")
	}
	if p.trafficClass != 0 {
		attr.TrafficClass = &p.trafficClass
	}
	if p.trafficClass&ecnBits != 0 && p.cfg.Type == qp.RC {
		attr.ECN = new(true)
	}
	if flags.Changed("qp-timeout") {
		if attr.Timeout = new(time.Duration); p.timeoutCode > 0 {
			*attr.Timeout = mad.Timeout(p.timeoutCode).Duration()
		}
	}
	if flags.Changed("retry_count") {
		attr.Retries = new(int(p.retries))
	}
	return nil
}

func (p *perfCommand) settleRate(flags *pflag.FlagSet) error {
	unit := map[string]float64{"g": 1e9 / 8, "M": 1 << 20, "p": 1}[p.rateUnits]
	if p.rateType == "PP" { // the rate of packet pacing (PP) is always in kbit/s
		unit, p.rateUnits = 1e3/8, ""
	}
	switch {
	case p.rateType != "SW" && p.rateType != "HW" && p.rateType != "PP":
		return fmt.Errorf("--rate_limit_type %s is not SW, HW or PP", p.rateType)
	case unit == 0:
		return fmt.Errorf("--rate_units %s is not g, M or p", p.rateUnits)
	case !flags.Changed("rate_limit"):
	case !(p.rate > 0 && p.rate < 1e15):
		return fmt.Errorf("--rate_limit %v is not a positive number", p.rate)
	default:
		p.cfg.Limit.Rate, p.cfg.Limit.Messages = p.rate*unit, p.rateUnits == "p"
	}
	return nil
}

func (p *perfCommand) settleGroup() error {
	if p.group == "" {
		return nil
	}
	group, _ := netip.ParseAddr(p.group)
	var octets []byte
	for field := range strings.SplitSeq(p.group, ":") {
		if n, err := strconv.ParseUint(field, 0, 8); err == nil {
			octets = append(octets, byte(n))
		}
	}
	if len(octets) == 16 && strings.Count(p.group, ":") == 15 {
		group = netip.AddrFrom16([16]byte(octets))
	}
	if p.cfg.Group = group.Unmap(); !p.cfg.Group.IsMulticast() {
		return fmt.Errorf("-M %s is no multicast group", p.group)
	}
	return nil
}

func (p *perfCommand) readPayload() error {
	const longest = 1 << 24
	if p.payloadFile == "" {
		return nil
	}
	f, err := os.Open(p.payloadFile)
	if err != nil {
		return err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, longest+1))
	if err != nil || len(text) > longest {
		return cmp.Or(err, fmt.Errorf("%s is longer than %d MiB", p.payloadFile, longest>>20))
	}
	for word := range strings.FieldsFuncSeq(string(text), func(r rune) bool { return r == ',' || r == '\ufeff' || unicode.IsSpace(r) }) {
		n, err := strconv.ParseUint(word, 0, 32)
		if err != nil {
			return fmt.Errorf("%s: %.20q is no 32-bit number, such as 0xaaaaaaaa", p.payloadFile, word)
		}
		p.cfg.Payload = binary.LittleEndian.AppendUint32(p.cfg.Payload, uint32(n))
	}
	if p.cfg.Payload == nil {
		return fmt.Errorf("%s is empty", p.payloadFile)
	}
	return nil
}

// A byteCount is a size that may end in K or M, as perftest's may.
type byteCount int

func (b *byteCount) String() string { return fmt.Sprint(int(*b)) }
func (b *byteCount) Type() string   { return "size" }

func (b *byteCount) Set(text string) error {
	shift := 0
	if digits, ok := strings.CutSuffix(strings.ToUpper(text), "K"); ok {
		text, shift = digits, 10
	} else if digits, ok := strings.CutSuffix(digits, "M"); ok {
		text, shift = digits, 20
	}
	n, err := strconv.ParseInt(text, 0, strconv.IntSize-shift)
	if err != nil {
		return errors.Unwrap(err)
	}
	*b = byteCount(n << shift)
	return nil
}

// seconds is a flag for a time: a plain number of seconds, or a duration with a unit, such as 500ms.
type seconds time.Duration

func (s *seconds) String() string { return fmt.Sprint(time.Duration(*s).Seconds()) }
func (*seconds) Type() string     { return "seconds" }

func (s *seconds) Set(text string) error {
	d, err := time.ParseDuration(text)
	if n, notNumber := strconv.ParseFloat(text, 64); notNumber == nil && n >= 0 && n < 1e9 {
		d, err = time.Duration(n*float64(time.Second)), nil
	}
	if err != nil || d < 0 {
		return errors.New("want a number of seconds, or a time such as 500ms")
	}
	*s = seconds(d)
	return nil
}
