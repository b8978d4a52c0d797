package main

import (
	"bytes"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/rocetest"
)

func getProperty(offset uint32) command {
	return command{Opcode: opFabrics, NSID: fabricsPropertyGet, CDW11: offset}
}

func TestIdentify(t *testing.T) {
	withHost(t, rocetest.Link{}, func(t *testing.T, h *host) {
		q, _ := h.attach(0)
		for _, field := range []struct {
			name      string
			cns, nsid uint32
			offset    int
			want      string
		}{
			{"SUBNQN", 1, 0, 768, testNQN + "\x00"},
			{"VWC", 1, 0, 525, "\x01"},
			{"IOCCSZ", 1, 0, 1792, "\x04\x01\x00\x00"},
			{"NSZE", 0, 1, 0, "\x00\x04\x00\x00\x00\x00\x00\x00"},
			{"LBADS", 0, 1, 130, "\x0c"},
			{"namespaces", 2, 0, 0, "\x01\x00\x00\x00\x00"},
			{"namespaces after the first", 2, 1, 0, "\x00"},
			{"UUID", 3, 1, 0, "\x03\x10\x00\x00" + string((&target{nqn: testNQN}).uuid())},
		} {
			q.expect(0, command{Opcode: opIdentify, NSID: field.nsid, CDW10: field.cns, Data: q.memory(identifySize)})
			if got := q.Buf[field.offset:][:len(field.want)]; string(got) != field.want {
				t.Errorf("%s is %q, want %q", field.name, got, field.want)
			}
		}
	})
}

func TestAdminCommands(t *testing.T) {
	withHost(t, rocetest.Link{}, func(t *testing.T, h *host) {
		q, _ := h.attach(0)
		page := q.memory(identifySize)
		for _, step := range []struct {
			command
			status status
			result uint64
		}{
			{getProperty(propertyVS), 0, 0x10300},
			{getProperty(propertyCSTS), 0, 1},
			{getProperty(propertyCAP), invalidField, 0}, // it has 8 bytes
			{getProperty(0x28), invalidField, 0},
			{command{Opcode: opFabrics, NSID: fabricsPropertySet, CDW11: propertyCSTS}, invalidField, 0},
			{command{Opcode: opFabrics, NSID: 0x05}, invalidOpcode, 0}, // Authentication Send
			{command{Opcode: 0x80}, invalidOpcode, 0},                  // Format NVM
			{command{Opcode: opAbort}, 0, 1},
			{command{Opcode: opIdentify, CDW10: 6, Data: page}, invalidField, 0},
			{command{Opcode: opIdentify, NSID: 2, Data: page}, invalidNamespace, 0},
			{command{Opcode: opIdentify, NSID: 1, Data: q.memory(512)}, invalidSGLLength, 0},
			{command{Opcode: opGetLogPage, CDW10: 127<<16 | 2, Data: q.memory(512)}, 0, 0},
			{command{Opcode: opGetLogPage, CDW10: 127<<16 | 5, Data: q.memory(512)}, invalidLogPage, 0},
			{command{Opcode: opGetLogPage, CDW10: 2, CDW11: 0xffff, Data: page}, invalidField, 0},
			{command{Opcode: opSetFeatures, CDW10: featureQueues}, 0, 0x000f000f},
			{command{Opcode: opSetFeatures, CDW10: featureKeepAlive, CDW11: 1500}, 0, 2000},
			{command{Opcode: opGetFeatures, CDW10: featureKeepAlive}, 0, 2000},
			{command{Opcode: opSetFeatures, CDW10: 1<<31 | featureEvents}, notSaveable, 0},
			{command{Opcode: opGetFeatures, CDW10: 0x7f}, invalidField, 0},
			{setCC(ccEnable | 1<<14), 0, 0},
			{getProperty(propertyCSTS), 0, 9}, // shutdown complete
		} {
			if got := q.expect(step.status, step.command); got != step.result {
				t.Errorf("command %+v gave %#x, want %#x", step.command, got, step.result)
			}
		}
	})
}

func TestEventRequestIsHeld(t *testing.T) {
	withHost(t, rocetest.Link{}, func(_ *testing.T, h *host) {
		q, _ := h.attach(0)
		q.submit(command{Opcode: opAsyncEvent})
		time.Sleep(time.Second)
		q.expect(tooManyEvents, command{Opcode: opAsyncEvent})
	})
}

func TestRejectedQueues(t *testing.T) {
	withHost(t, rocetest.Link{}, func(t *testing.T, h *host) {
		rejects := func(want rejectReason, req queueRequest, attr qp.Attr) {
			t.Helper()
			_, err := h.dialWith(transport.QPConnConfig{PrivateData: encode(req), Attr: attr})
			reject, ok := errors.AsType[*transport.RejectError](err)
			if !ok || !bytes.HasPrefix(reject.PrivateData, []byte{0, 0, byte(want), 0}) {
				t.Errorf("request %+v: %v (%v), want reason %d", req, err, reject, want)
			}
		}
		rejects(rejectFormat, queueRequest{Format: 1, SendSize: 31}, qp.Attr{})
		rejects(rejectQueueID, queueRequest{QueueID: maxIOQueues + 1, SendSize: 31}, qp.Attr{})
		rejects(rejectSendSize, queueRequest{}, qp.Attr{})
		rejects(rejectSendSize, queueRequest{SendSize: maxQueueSize}, qp.Attr{})
		rejects(rejectReadDepth, queueRequest{SendSize: 31}, qp.Attr{ResponderDepth: new(0)})
		for range maxQueues {
			h.dial(0)
		}
		rejects(rejectNoResources, queueRequest{SendSize: 31}, qp.Attr{})

		time.Sleep(connectTimeout)
		if n := h.queuesLeft(); n != 0 {
			t.Errorf("%d queues outstay the time for Connect", n)
		}
		h.attach(0)
	})
}

func TestRefusedConnects(t *testing.T) {
	withHost(t, rocetest.Link{}, func(t *testing.T, h *host) {
		admin, io := h.dial(0), h.dial(1)
		refuses := func(q *hostQueue, want uint64, c command, data []byte) {
			t.Helper()
			if got := q.expect(invalidParameter, c, data...); got != want {
				t.Errorf("Connect blames parameter %#x, want %#x", got, want)
			}
		}
		connect, fresh := admin.connectCommand(), connectPayload(anyController, testNQN, "host")
		newer, larger := connect, connect
		newer.CDW10++
		larger.CDW11++
		admin.expect(sequenceError, getProperty(propertyVS))
		admin.expect(incompatibleFormat, newer, fresh...)
		admin.expect(invalidSGLLength, connect, fresh[:100]...)
		refuses(admin, badQueueID, io.connectCommand(), fresh)
		refuses(admin, badQueueSize, larger, fresh)
		refuses(admin, badSubsystem, connect, connectPayload(anyController, testNQN+"2", "host"))
		refuses(admin, badControllerID, connect, connectPayload(1, testNQN, "host"))
		id := uint16(admin.expect(0, connect, fresh...))
		admin.expect(sequenceError, connect, fresh...)

		join := connectPayload(id, testNQN, "host")
		admin.expect(sequenceError, command{Opcode: opKeepAlive}) // not enabled yet
		io.expect(sequenceError, io.connectCommand(), join...)
		admin.expect(0, setCC(ccEnable))
		io.expect(sequenceError, command{Opcode: opFlush, NSID: namespaceID})
		refuses(io, badControllerID, io.connectCommand(), connectPayload(id+1, testNQN, "host"))
		refuses(io, badHost, io.connectCommand(), connectPayload(id, testNQN, "another"))
		io.expect(0, io.connectCommand(), join...)
		h.dial(1).expect(sequenceError, io.connectCommand(), join...)
	})
}

func TestControllerEnds(t *testing.T) {
	const keepAlive = 5 * time.Second
	for name, c := range map[string]struct {
		end  func(admin *hostQueue)
		left int
	}{
		"reset":      {func(admin *hostQueue) { admin.expect(0, setCC(0)) }, 1},
		"disconnect": {func(admin *hostQueue) { admin.conn.Close() }, 0},
		"crash":      {func(admin *hostQueue) { admin.node.Crash(); time.Sleep(keepAlive) }, 0},
	} {
		t.Run(name, func(t *testing.T) {
			withHost(t, rocetest.Link{}, func(t *testing.T, h *host) {
				admin, io := h.attach(keepAlive)
				for range connectTimeout / (keepAlive / 2) * 2 {
					time.Sleep(keepAlive / 2)
					admin.expect(0, command{Opcode: opKeepAlive})
				}
				io.expect(0, command{Opcode: opFlush, NSID: namespaceID})
				c.end(admin)
				if n := h.queuesLeft(); n != c.left {
					t.Errorf("the target has %d queues, want %d", n, c.left)
				}
			})
		})
	}
}

func TestUnfitArguments(t *testing.T) {
	if _, err := newTarget(strings.Repeat("n", maxNQN+1), nil, blockSize, slog.Default()); err == nil {
		t.Error("a long NQN is accepted")
	}
	if _, err := newTarget(testNQN, nil, blockSize-1, slog.Default()); err == nil {
		t.Error("a disk without blocks is accepted")
	}
}
