//go:build linux && (amd64 || arm64)

package supervisor

import (
	"errors"
	"strings"
	"testing"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"
)

// These hosts cannot be made without root, so their answers are faked.

func TestYamaScopes(t *testing.T) {
	for scope, works := range map[string][2]bool{"": {true, true}, "0": {true, true}, "1": {true, true}, "2": {false, true}, "3": {}} {
		if got := [2]bool{checkYama(scope, false) == nil, checkYama(scope, true) == nil}; got != works {
			t.Errorf("at scope %q it works without and with privilege: %v, want %v", scope, got, works)
		}
	}
}

func TestRefusalsNameTheirCure(t *testing.T) {
	for errno, cure := range map[unix.Errno]string{unix.EINVAL: "Linux 5.19", unix.EBUSY: "outside the other", unix.EPERM: "allow the seccomp"} {
		if err := explainRefusal(errno); !strings.Contains(err.Error(), cure) {
			t.Errorf("%v is explained as %q", errno, err)
		}
	}
}

func TestAnUnreadableProcessGetsNoRealDevice(t *testing.T) {
	warnings := 0
	c := call{supervisor: &supervisor{Config: Config{Log: zap.NewNop(), Warn: func(string) { warnings++ }}}}
	if err := c.openUnseen(); !errors.Is(err, errUnrelated) {
		t.Errorf("without real devices: %v", err)
	}
	c.hasRealDevices = true
	for range 2 {
		if err := c.openUnseen(); !errors.Is(err, unix.EACCES) || warnings != 1 {
			t.Errorf("with real devices: %v, and %d warnings", err, warnings)
		}
	}
}
