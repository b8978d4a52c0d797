package stream

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/goroce/roce/qp"
	"github.com/goroce/roce/transport"
	"github.com/goroce/roce/transport/internal/conn"
	"github.com/goroce/roce/transport/stream/internal/framing"
)

const defaultWindow = 2 << 20

// A Config holds the settings of one end of a stream. The ends need not agree.
type Config struct {
	_ struct{} // keyed literals only

	// Window is how many received bytes may wait for Read, and how many written bytes may wait to
	// be acknowledged, from 4 KiB to 1 GiB. Only the bytes that do wait take memory. The default
	// window is 2 MiB, and grows up to 64 MiB where a long path needs that. The default window is
	// also subject to the device's [transport.Limits].UnreadMemory.
	Window int

	// PeerTimeout is as in [transport.ConnConfig]; default 15 s.
	PeerTimeout *time.Duration

	// BackgroundClose makes Close return at once, as TCP's does, while the device delivers what was
	// written. Closing the device cuts that delivery off, so end the program with
	// [transport.Device.Shutdown].
	BackgroundClose bool

	// Attr is for the queue pairs, as in [transport.QPConnConfig]. Streams share queue pairs only
	// if they have the same Attr and PeerTimeout.
	Attr qp.Attr
}

func (cfg *Config) window() int { return cmp.Or(cfg.Window, defaultWindow) }

// isFixed reports whether the user has chosen the window. It then never grows, and the device's
// default limit on unread data does not apply.
func (cfg *Config) isFixed() bool { return cfg.Window != 0 }

// check says why cfg cannot be used on dev.
func (cfg *Config) check(dev *transport.Device) error {
	if dev == nil {
		return errors.New("the device is nil")
	}
	if window := cfg.window(); window < framing.MinWindow || window > framing.MaxWindow {
		return fmt.Errorf("a Window of %d is outside %d to %d", window, framing.MinWindow, framing.MaxWindow)
	}
	return cmp.Or(conn.CheckPeerTimeout(cfg.PeerTimeout), checkLimits(dev.Info().Limits))
}

// trunkSettings is the part of a Config that all streams on a trunk have in common. It is a string
// so that it can be compared, and does not change with what the Config points to.
type trunkSettings string

func (cfg *Config) trunkSettings() trunkSettings {
	if cfg.PeerTimeout == nil && reflect.ValueOf(cfg.Attr).IsZero() {
		return ""
	}
	text, _ := json.Marshal(Config{PeerTimeout: cfg.PeerTimeout, Attr: cfg.Attr}) // all are numbers and addresses
	return trunkSettings(text)
}
