package mr

import (
	"errors"
	"fmt"
	"sync"

	"github.com/goroce/roce/packet"
)

// A WindowType says who may use a window, and how it is revoked.
type WindowType uint8

// These are the window types, with libibverbs' numbers.
const (
	// Type1 works through any queue pair of its domain. It may be bound again at
	// will, and binding an empty span unbinds it.
	Type1 WindowType = 1

	// Type2 works only through the queue pair that bound it, and must be
	// invalidated, locally or by the peer, before it is bound again.
	Type2 WindowType = 2
)

// A Window grants peers rights to part of a region, under a key of its own that is cheap to revoke.
// To bind a window is to attach it to such a part; see [Window.Binding]. Once a window has been
// unbound in any way, its old key is never honoured again, even for a transfer under way.
type Window struct {
	pd    *PD
	typ   WindowType
	index keyIndex

	mu        sync.Mutex
	key       packet.RKey
	offered   uint8 // counts the bindings made, so that each gets another tag
	destroyed bool
	span      Span // span.mem is nil while unbound
	base      uint64
	access    Access
	owner     *DMA // the queue pair that bound a type 2 window
}

// NewWindow returns an unbound window.
func (pd *PD) NewWindow(typ WindowType) (*Window, error) {
	if typ != Type1 && typ != Type2 {
		return nil, fmt.Errorf("mr: no window has type %d", typ)
	}
	w := &Window{pd: pd, typ: typ}
	if err := pd.addWindow(w); err != nil {
		return nil, fmt.Errorf("mr: new window: %w", err)
	}
	w.offered = uint8(w.key.Uint32())
	return w, nil
}

// Destroy unbinds the window and frees its keys. A second call does nothing.
func (w *Window) Destroy() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.destroyed {
		w.destroyed = true
		w.unbind()
		w.pd.forget(w.key)
	}
	return nil
}

// A Binding holds the arguments of a request to bind a window.
type Binding struct {
	_ struct{} // keyed literals only

	Window *Window
	Span   Span   // from [Region.Span]; the region needs WindowBind
	Access Access // remote rights, and ZeroBased for type 2
	Tag    uint8  // the low 8 bits of the new key
}

// Binding returns a binding of w with the next tag, so that a key is reused only after 256
// bindings. The binding takes effect when a queue pair carries it out, as a BindWindow request.
func (w *Window) Binding(span Span, access Access) Binding {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.offered++
	return Binding{Window: w, Span: span, Access: access, Tag: w.offered}
}

// Remote returns the descriptor that is valid once b is carried out. A SEND that is posted right
// after the bind request may already carry the descriptor to the peer.
func (b Binding) Remote() Remote {
	if b.Window == nil || b.Span.mem == nil {
		return Remote{}
	}
	r := Remote{Key: b.Window.index.key(b.Tag), Length: uint64(b.Span.length)}
	if !b.Access.has(ZeroBased) {
		r.Addr = b.Span.mem.base + uint64(b.Span.offset)
	}
	return r
}

func (w *Window) bind(b *Binding, through *DMA) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.destroyed:
		return errors.New("the window is destroyed")
	case w.pd != through.pd:
		return errors.New("the window is in another protection domain")
	case w.typ == Type1 && b.Access.has(ZeroBased):
		return errors.New("a type 1 window cannot be zero-based")
	case w.typ == Type1 && b.Span.length == 0:
		w.unbind()
		return nil
	case w.typ == Type2 && w.span.mem != nil:
		return errors.New("the type 2 window is still bound")
	case b.Span.length == 0 || b.Span.mem == nil:
		return errors.New("the span is empty or not from a region")
	}
	remote := b.Remote()
	if err := b.Span.mem.addWindow(b, w.pd, remote.Addr); err != nil {
		return err
	}
	w.unbind()
	w.key, w.span, w.base, w.access = remote.Key, b.Span, remote.Addr, b.Access
	if w.typ == Type2 {
		w.owner = through
	}
	return nil
}

func (m *memory) addWindow(b *Binding, pd *PD, base uint64) error {
	m.lock()
	defer m.unlock()
	if err := b.Span.check(pd, WindowBind); err != nil {
		return fmt.Errorf("the span: %w", err)
	}
	if m.access.has(ZeroBased) {
		return errors.New("the region is zero-based")
	}
	if err := b.Access.checkBacked(m, m.access, base, b.Span.offset); err != nil {
		return err
	}
	m.windows++
	return nil
}

func (w *Window) unbind() {
	if m := w.span.mem; m != nil {
		m.lock() // waits for any access through the window that is under way
		m.windows--
		m.unlock()
	}
	w.span, w.owner = Span{}, nil
}

// admits reports whether key, arriving through d, gives access to w. The caller holds w's lock.
func (w *Window) admits(key packet.RKey, d *DMA) bool {
	return w.span.mem != nil && w.key == key && (w.typ == Type1 || w.owner == d)
}
