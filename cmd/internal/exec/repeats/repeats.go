// Package repeats keeps a log short when a program does the same thing many times.
package repeats

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// maxLines is how many different lines are remembered. Then their counts are printed, and they are forgotten.
const maxLines = 4096

// Gather returns a core that prints a line the first time, and again with its count after 10, 100 and so on. Sync
// prints the last counts.
func Gather(c zapcore.Core) zapcore.Core {
	return &core{Core: c, memory: &memory{lines: make(map[string]*line)}}
}

type core struct {
	zapcore.Core
	*memory
	context string // the fields that With has added
}

type memory struct {
	mu    sync.Mutex
	lines map[string]*line
}

type line struct {
	to             zapcore.Core
	entry          zapcore.Entry
	fields         []zapcore.Field
	times, printed int
}

func formatFields(fields []zapcore.Field) string {
	values := zapcore.NewMapObjectEncoder()
	for _, f := range fields {
		f.AddTo(values)
	}
	return fmt.Sprint(values.Fields)
}

func (c *core) With(fields []zapcore.Field) zapcore.Core {
	return &core{c.Core.With(fields), c.memory, c.context + formatFields(fields)}
}

func (c *core) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if c.Enabled(entry.Level) {
		return checked.AddCore(entry, c)
	}
	return checked
}

func (c *core) Write(entry zapcore.Entry, fields []zapcore.Field) (err error) {
	key := entry.Message + c.context + formatFields(fields)
	c.mu.Lock()
	defer c.mu.Unlock()
	l := c.lines[key]
	if l == nil {
		if len(c.lines) >= maxLines {
			err = c.flush()
		}
		l = &line{to: c.Core, entry: entry, fields: slices.Clone(fields)}
		c.lines[key] = l
	}
	if l.times++; l.times >= 10*l.printed {
		return errors.Join(err, l.print())
	}
	return err
}

func (l *line) print() error {
	entry, fields := l.entry, l.fields
	if l.printed = l.times; l.times > 1 {
		entry.Time, fields = time.Now(), append(slices.Clip(fields), zap.Int("times", l.times))
	}
	return l.to.Write(entry, fields)
}

func (m *memory) flush() (err error) {
	byAge := func(a, b *line) int {
		return cmp.Or(a.entry.Time.Compare(b.entry.Time), cmp.Compare(a.entry.Message, b.entry.Message))
	}
	for _, l := range slices.SortedFunc(maps.Values(m.lines), byAge) {
		if l.times > l.printed {
			err = errors.Join(err, l.print())
		}
	}
	clear(m.lines)
	return err
}

func (c *core) Sync() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return errors.Join(c.flush(), c.Core.Sync())
}
