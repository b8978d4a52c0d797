package repeats

import (
	"fmt"
	"slices"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
)

func TestRepeatedLinesAreCounted(t *testing.T) {
	core, printed := observer.New(zap.InfoLevel)
	log := zap.New(Gather(core))
	for range 123 {
		log.With(zap.Int("device", 0)).Warn("refused", zap.Int("qp", 1))
		log.Debug("unwanted")
	}
	log.With(zap.Int("device", 1)).Warn("refused", zap.Int("qp", 1))
	log.With(zap.Int("device", 0)).Warn("refused", zap.Int("qp", 2))
	if err := log.Sync(); err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, line := range printed.All() {
		got = append(got, fmt.Sprint(line.ContextMap()))
	}
	want := []string{
		"map[device:0 qp:1]", "map[device:0 qp:1 times:10]", "map[device:0 qp:1 times:100]",
		"map[device:1 qp:1]", "map[device:0 qp:2]", "map[device:0 qp:1 times:123]",
	}
	if !slices.Equal(got, want) {
		t.Errorf("the lines are %q, want %q", got, want)
	}
}
