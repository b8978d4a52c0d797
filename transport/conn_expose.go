package transport

import (
	"github.com/goroce/roce/mr"
)

// An Exposure is a slice that the peer of a [Conn] may use. It is an [mr.Region]
// that lasts no longer than the connection. Its Remote method gives the
// descriptor to send to the peer.
type Exposure struct {
	*mr.Region
	conn *Conn
}

// Expose lets the peer use buf as cfg allows, until [Exposure.Deregister] or until the connection
// is closed. Set cfg.Access, since the zero value grants the peer nothing; [mr.LocalWrite] is
// implied by the rights that need it. If other connections share the protection domain, their peers
// can use buf too.
func (c *Conn) Expose(buf []byte, cfg mr.Config) (*Exposure, error) {
	if cfg.Access&(mr.RemoteWrite|mr.RemoteAtomic) != 0 {
		cfg.Access |= mr.LocalWrite
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.flushed != nil {
		return nil, c.opError("expose", errConnClosed.Cause)
	}
	region, err := c.end.PD.Register(buf, cfg)
	if err != nil {
		return nil, c.opError("expose", err)
	}
	if c.exposed == nil {
		c.exposed = make(map[*Exposure]struct{})
	}
	e := &Exposure{Region: region, conn: c}
	c.exposed[e] = struct{}{}
	return e, nil
}

// Deregister revokes the exposure. Once it returns, the engine never touches the
// slice again, and a peer that tries gets [qp.RemoteAccessError], which ends the
// connection. A second call does nothing.
func (e *Exposure) Deregister() error {
	if err := e.Region.Deregister(); err != nil {
		return err
	}
	e.conn.mu.Lock()
	defer e.conn.mu.Unlock()
	delete(e.conn.exposed, e)
	return nil
}

func (c *Conn) revokeAll() {
	c.mu.Lock()
	exposed := c.exposed
	c.exposed = nil
	c.mu.Unlock()
	for e := range exposed {
		_ = e.Region.Deregister() // fails if windows are bound, and their owner then cleans up
	}
}
