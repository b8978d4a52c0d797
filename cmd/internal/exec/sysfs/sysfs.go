// Package sysfs keeps the files by which programs find a host's RDMA devices: those under /sys, and stand-ins for
// those in /dev/infiniband. They are real files in a folder, which takes the place of the root.
package sysfs

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/goroce/roce/cmd/internal/exec/abi"
	"github.com/goroce/roce/cmd/internal/exec/status"
)

// CMPath is the connection manager's device file.
const CMPath = deviceFolder + "/rdma_cm"

const deviceFolder, classes, virtual = "/dev/infiniband", "/sys/class/", "/sys/devices/virtual/"

// VerbsPath returns a device's file.
func VerbsPath(d *status.Device) string { return deviceFolder + "/" + d.VerbsName() }

// Mentions reports whether a path could lead to one that [Covers] accepts. It is quick.
func Mentions(text string) bool {
	return strings.Contains(text, "infiniband") || strings.Contains(text, "rdma_cm") || strings.Contains(text, "/char/")
}

// Covers reports whether a clean, absolute path is one of RDMA's. A tree then answers for it in the place of the
// system, which also hides any real devices.
func Covers(name string) bool {
	isWithin := func(folder string) bool { return strings.HasPrefix(name+"/", folder+"/") }
	return isWithin(deviceFolder) || isWithin(classes+"misc/rdma_cm") || isWithin(virtual+"misc/rdma_cm") ||
		strings.HasPrefix(name, "/sys/") && strings.Contains(name, "/infiniband")
}

// lifespan is how old a counter may be in a file that a program keeps open. It is Linux's default.
const lifespan = 10 * time.Millisecond

// A Tree is one host's files. It is safe for concurrent use.
type Tree struct {
	folder  string
	devices func() []status.Device

	mu      sync.Mutex
	shown   map[string]string // what the files that change hold
	watched bool              // a program has looked at a counter
	closed  bool
}

// New writes the files of some devices into a new folder. It calls devices again whenever it needs their states
// and counters.
func New(folder string, devices func() []status.Device) (*Tree, error) {
	t := &Tree{folder: folder, devices: devices, shown: make(map[string]string)}
	files := map[string]string{CMPath: "", classes + "infiniband_verbs/abi_version": "6"}
	links := make(map[string]string)
	add := func(class, name string, attributes map[string]string) {
		home := virtual + class + "/" + name
		for attribute, text := range attributes {
			files[home+"/"+attribute] = text
		}
		links[classes+class+"/"+name], links[home+"/subsystem"] = "../.."+strings.TrimPrefix(home, "/sys"), "../../../../class/"+class
	}
	add("misc", "rdma_cm", deviceFile("rdma_cm", status.CMMajor, status.CMMinor, status.CMABI))
	for _, d := range devices() {
		verbs := deviceFile(d.VerbsName(), status.VerbsMajor, d.VerbsMinor(), status.VerbsABI)
		files[VerbsPath(&d)], verbs["ibdev"] = "", d.Name
		add("infiniband_verbs", d.VerbsName(), verbs)
		add("infiniband", d.Name, attributes(&d))
		maps.Copy(t.shown, changing(&d))
	}
	maps.Copy(files, t.shown)
	create := func(all map[string]string, one func(name, text string) error) error {
		for name, text := range all {
			if err := errors.Join(os.MkdirAll(folder+path.Dir(name), 0o755), one(folder+name, text)); err != nil {
				return err
			}
		}
		return nil
	}
	err := errors.Join(
		create(files, func(name, text string) error { return os.WriteFile(name, []byte(text+"\n"), 0o644) }),
		create(links, func(name, target string) error { return os.Symlink(target, name) }),
		filepath.WalkDir(folder, func(name string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				err = os.Chmod(name, 0o755) // whatever the umask, so that a process of another user can enter it
			}
			return err
		}))
	if err != nil {
		t.Close()
		return nil, err
	}
	return t, nil
}

func deviceFile(name string, major, minor uint32, abi int) map[string]string {
	return map[string]string{
		"abi_version": fmt.Sprint(abi), "dev": fmt.Sprint(major, ":", minor),
		"uevent": fmt.Sprintf("MAJOR=%d\nMINOR=%d\nDEVNAME=infiniband/%s\nDEVMODE=0666", major, minor, name),
	}
}

const port = "ports/1/"

// attributes returns the files of a device that never change.
func attributes(d *status.Device) map[string]string {
	files := map[string]string{
		"node_type": "1: CA", "node_desc": "roce exec", "fw_ver": "", "parent": d.Interface, "uevent": "NAME=" + d.Name,
		"node_guid": inGroups(d.GUID[:]), "sys_image_guid": inGroups(d.GUID[:]),

		// rxe has no hardware and so no such folder, but programs that are written for NICs look for it.
		"device/net/" + d.Interface + "/dev_port": "0",

		port + "link_layer": "Ethernet", port + "rate": "10 Gb/sec (1X FDR10)", port + "lid": "0x0", port + "pkeys/0": "0xffff",
		port + "lid_mask_count": "0", port + "sm_lid": "0x0", port + "sm_sl": "0", port + "cap_mask": "0x00010000",
		port + "hw_counters/lifespan": fmt.Sprint(lifespan.Milliseconds()),
	}
	for index := range abi.GIDs {
		var gid [16]byte
		if index < abi.UsedGIDs {
			gid = d.Addr.As16()
		}
		// A GID is an address of the device, in IPv6 form. On Linux, reading these two files fails for an
		// empty entry of the GID table. Here they are readable, since libibverbs only needs them to exist.
		files[fmt.Sprint(port, "gid_attrs/types/", index)] = "RoCE v2"
		files[fmt.Sprint(port, "gid_attrs/ndevs/", index)] = d.Interface
		files[fmt.Sprint(port, "gids/", index)] = inGroups(gid[:])
	}
	return files
}

// changing returns the other files of a device, by their whole paths.
func changing(d *status.Device) map[string]string {
	in := virtual + "infiniband/" + d.Name + "/" + port
	files := map[string]string{in + "state": "4: ACTIVE", in + "phys_state": "5: LinkUp"}
	if d.State != status.Active {
		files[in+"state"], files[in+"phys_state"] = "1: DOWN", "3: Disabled"
	}
	for _, name := range status.OfRxe {
		files[in+"hw_counters/"+string(name)] = fmt.Sprint(d.Counters[name])
	}
	return files
}

// inGroups writes a GUID or a GID as sysfs does.
func inGroups(b []byte) string {
	text := fmt.Sprintf("%x", b[:2])
	if len(b) > 2 {
		text += ":" + inGroups(b[2:])
	}
	return text
}

// Folder returns where the files are.
func (t *Tree) Folder() string { return t.folder }

// Opening says that a program is about to open a path.
func (t *Tree) Opening(name string) {
	if !strings.Contains(name, "/hw_counters/") && !strings.HasSuffix(name, "state") {
		return
	}
	t.Update()
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.watched {
		t.watched = true
		go func() {
			for t.Update() {
				time.Sleep(lifespan)
			}
		}()
	}
}

// Update brings the files up to date, and reports whether the tree is still open.
func (t *Tree) Update() (open bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed {
		return false
	}
	for _, d := range t.devices() {
		if d.State == status.Removed {
			t.remove(&d)
			continue
		}
		for name, text := range changing(&d) {
			if t.shown[name] != text && overwrite(t.folder+name, text+"\n") == nil {
				t.shown[name] = text
			}
		}
	}
	return true
}

// overwrite never leaves a file empty, since a program may be reading it.
func overwrite(name, text string) error {
	f, err := os.OpenFile(name, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(text)
	return errors.Join(err, f.Truncate(int64(len(text))), f.Close())
}

func (t *Tree) remove(d *status.Device) {
	for _, name := range []string{"infiniband/" + d.Name, "infiniband_verbs/" + d.VerbsName()} {
		_ = errors.Join(os.Remove(t.folder+classes+name), os.RemoveAll(t.folder+virtual+name)) // they may be gone already
	}
	_ = os.Remove(t.folder + VerbsPath(d))
}

// Close removes the files.
func (t *Tree) Close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed = true
	_ = os.RemoveAll(t.folder) // the system cleans up what is left
}
