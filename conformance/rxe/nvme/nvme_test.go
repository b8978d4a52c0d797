package nvme

import (
	"bytes"
	"crypto/md5"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/goroce/roce/conformance/rxe/lab"
)

const (
	writers   = 4
	fileCount = 32
	fileSize  = 1 << 20

	sourceDir  = "/run/tmp/source" // in the guest
	mountPoint = "/run/tmp/disk"
)

func TestLinuxInitiator(t *testing.T) {
	for _, kernel := range []string{"6.12", "6.1"} {
		t.Run(kernel, func(t *testing.T) {
			r := newRig(t, kernel)
			// A failed case leaves a disk mounted, so the later ones cannot run.
			_ = t.Run("ext4", r.testExt4) && t.Run("loss", r.testLoss) && t.Run("restart", r.testRestart)
		})
	}
}

var trouble = regexp.MustCompile(`(?i).*(nvme|ext4|I/O).*(error|fail|time.?out|reconnect).*`)

func (r *rig) testExt4(t *testing.T) {
	if line := trouble.FindString(r.roundTrip(t)); line != "" {
		t.Errorf("the kernel complains: %s", line)
	}
}

// When rxe resends a command, it also repeats the memory registrations queued
// behind it, finds their regions "not free", and fails its queue pair. No target
// can prevent that, so testLoss allows reconnects for this cause, and no other.
func (r *rig) testLoss(t *testing.T) {
	shell(t, r.Guest, `echo 'file rxe_mr.c format "not free" +p' >/proc/dynamic_debug/control`)
	shortenTimeout(t, r.Lab) // Linux 6.1 notices the failure in no other way
	dropped := r.Lose(t, 1)
	log := r.roundTrip(t)

	from, to := dropped()
	periods := strings.Split(log, "starting error recovery")
	reconnects := len(periods) - 1
	t.Logf("dropped %d packets from the guest and %d to it; %d reconnects", from, to, reconnects)
	if from == 0 || to == 0 {
		t.Error("want losses both ways")
	}
	for _, before := range periods[:reconnects] {
		if !strings.Contains(before, "not free") {
			t.Errorf("the kernel gave up a connection after:\n%s", before)
		}
	}
}

// roundTrip writes and checks a file system, and returns the kernel's log.
func (r *rig) roundTrip(t *testing.T) string {
	image := newImage(t, r.Lab)
	startTarget(t, r.Nobody, r.program, r.Host.IPv4, image)
	device := attach(t, r.Lab, r.Host.IPv4)
	r.format(t, device)
	r.startWriters(t, "").Wait()
	r.readBack(t, device)

	log := detach(t, r.Lab)
	if !strings.Contains(log, "creating 2 I/O queues") {
		t.Error("want an I/O queue for each of two processors")
	}
	r.Host.Run(t, "e2fsck", "-fn", image)
	return log
}

var written = regexp.MustCompile(`wrote (\d+)\n`)

// testRestart runs over IPv6, so that both families are covered.
func (r *rig) testRestart(t *testing.T) {
	shortenTimeout(t, r.Lab) // rxe resends to a dead peer for ever
	image, addr := newImage(t, r.Lab), r.Host.IPv6
	target := startTarget(t, r.Nobody, r.program, addr, image)
	device := attach(t, r.Lab, addr)
	r.format(t, device)

	writing := r.startWriters(t, "conv=fsync")
	writing.WaitOutput("wrote 8\n")
	target.Kill()
	wreck := filepath.Join(t.TempDir(), "wreck.img")
	r.Host.Run(t, "cp", image, wreck)
	flushed := written.FindAllStringSubmatch(writing.Output(), -1)
	t.Logf("killed the target with %d of %d files flushed", len(flushed), fileCount)
	if len(flushed) == fileCount {
		t.Fatal("the writers had finished")
	}

	startTarget(t, r.Nobody, r.program, addr, image)
	writing.Wait()
	r.readBack(t, device)
	if log := detach(t, r.Lab); !strings.Contains(log, "Successfully reconnected") {
		t.Error("the kernel did not reconnect")
	}
	r.Host.Run(t, "e2fsck", "-fn", image)

	// What was flushed must be in the file as the dead target left it, without
	// the help of anything that the kernel sent again.
	r.Host.Run(t, "e2fsck", "-y", "-E", "journal_only", wreck)
	saved := t.TempDir()
	r.Host.Run(t, "debugfs", "-R", "rdump / "+saved, wreck)
	for _, match := range flushed {
		name := match[1]
		if got, err := os.ReadFile(filepath.Join(saved, name)); !bytes.Equal(got, r.files[name]) {
			t.Errorf("file %s was flushed, but is lost or damaged (%d bytes, error %v)", name, len(got), err)
		}
	}
}

// A rig is a lab whose guest holds the files to write.
type rig struct {
	*lab.Lab
	program string
	files   map[string][]byte
}

func newRig(t *testing.T, kernel string) *rig {
	l := lab.New(t, lab.Options{Kernel: kernel, CPUs: 2})
	r := &rig{Lab: l, program: buildTarget(t, l), files: map[string][]byte{}}
	dir := filepath.Join(l.Dir, "source")
	if err := os.Mkdir(dir, 0o755); err != nil {
		t.Fatal(err)
	}
	random := rand.NewChaCha8([32]byte{})
	for i := range fileCount {
		name, data := fmt.Sprint(i), make([]byte, fileSize)
		_, _ = random.Read(data) // never fails
		if err := os.WriteFile(filepath.Join(dir, name), data, 0o644); err != nil {
			t.Fatal(err)
		}
		r.files[name] = data
	}
	shell(t, l.Guest, fmt.Sprintf("cp -r %q %s; mkdir %s; modprobe -a crc32c_generic ext4 nvme-rdma", dir, sourceDir, mountPoint))
	return r
}

func (r *rig) format(t *testing.T, device string) {
	shell(t, r.Guest, fmt.Sprintf("mkfs.ext4 -q %[1]s; mount -t ext4 %[1]s %[2]s", device, mountPoint))
}

// startWriters copies the files to the disk, several at once, and names each
// when dd has ended.
func (r *rig) startWriters(t *testing.T, ddFlags string) *lab.Process {
	return r.Guest.Start(t, "bash", "-c", fmt.Sprintf(
		`seq 0 %d | xargs -P %d -I N sh -c 'dd if=%s/N of=%s/N bs=64k status=none %s && echo wrote N'`,
		fileCount-1, writers, sourceDir, mountPoint, ddFlags))
}

// readBack mounts the disk anew, and checks every file with direct I/O.
func (r *rig) readBack(t *testing.T, device string) {
	sums := shell(t, r.Guest, fmt.Sprintf(`
		umount %[2]s
		mount -t ext4 %[1]s %[2]s
		cd "$(mktemp -d)"
		seq 0 %[3]d | xargs -P %[4]d -I N dd if=%[2]s/N of=N iflag=direct bs=1M status=none
		umount %[2]s
		md5sum *`, device, mountPoint, fileCount-1, writers))
	for name, data := range r.files {
		if !strings.Contains(sums, fmt.Sprintf("%x  %s\n", md5.Sum(data), name)) {
			t.Fatalf("file %s differs or is missing:\n%s", name, sums)
		}
	}
}
