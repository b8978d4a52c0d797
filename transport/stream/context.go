package stream

import (
	"context"
	"net"
)

type connKey struct{}

// NewContext returns a copy of ctx that carries c, for [FromContext]. It fits the field ConnContext of an http.Server.
func NewContext(ctx context.Context, c net.Conn) context.Context {
	return context.WithValue(ctx, connKey{}, c)
}

// FromContext returns the stream that ctx carries, or nil. A handler so learns who its client is, from [Conn.TLS].
func FromContext(ctx context.Context) *Conn {
	c, _ := ctx.Value(connKey{}).(*Conn)
	return c
}
