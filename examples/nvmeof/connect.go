package main

import "context"

// A failed Connect command names the invalid parameter with one of these values. Each is the parameter's
// offset in the command or, if bit 16 is set, in the command's data.
const (
	badQueueID      = 42
	badQueueSize    = 44
	badControllerID = 1<<16 | 16
	badSubsystem    = 1<<16 | 256
	badHost         = 1<<16 | 512
)

// anyController is the controller ID with which a host asks for a new controller.
const anyController = 0xffff

// connect carries out a queue's first command. On the admin queue it makes a
// controller, and on an I/O queue it joins one.
func (q *queue) connect(ctx context.Context, r *request) error {
	q.connecting.Lock()
	defer q.connecting.Unlock()
	format, id, size := uint16(r.CDW10), uint16(r.CDW10>>16), int(uint16(r.CDW11))+1
	switch {
	case q.controller.Load() != nil:
		return sequenceError
	case format != 0:
		return incompatibleFormat
	case id != q.id:
		return r.refuse(badQueueID)
	case size != q.size:
		return r.refuse(badQueueSize)
	}
	raw, err := r.fetch(ctx, connectDataSize)
	if err != nil {
		return err
	}
	data, _ := decode[connectData](raw)
	if data.Subsystem.String() != q.target.nqn {
		return r.refuse(badSubsystem)
	}
	if q.id == 0 {
		return q.connectAdmin(r, &data)
	}
	return q.connectIO(r, &data)
}

func (q *queue) connectAdmin(r *request, data *connectData) error {
	if data.ControllerID != anyController {
		return r.refuse(badControllerID)
	}
	c := &controller{
		target: q.target, host: data.Host.String(), admin: q,
		io: map[uint16]*queue{}, keepAlive: keepAlivePeriod(r.CDW12),
	}
	q.target.add(c)
	q.controller.Store(c)
	c.heard()
	q.target.log.Info("host attached", "host", c.host, "controller", c.id)
	r.result = uint64(c.id)
	return nil
}

func (q *queue) connectIO(r *request, data *connectData) error {
	c := q.target.find(data.ControllerID)
	switch {
	case c == nil:
		return r.refuse(badControllerID)
	case c.host != data.Host.String():
		return r.refuse(badHost)
	}
	if err := c.join(q); err != nil {
		return err
	}
	q.watchdog.Stop() // the admin queue's watchdog covers the whole controller
	q.controller.Store(c)
	r.result = uint64(c.id)
	return nil
}

func (r *request) refuse(parameter uint64) error {
	r.result = parameter
	return invalidParameter
}
