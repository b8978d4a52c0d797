//go:build linux && (amd64 || arm64)

package exec

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path"

	"github.com/goroce/roce/cmd/internal/exec/uverbs"
	"github.com/goroce/roce/transport"
)

// The device files, with the numbers that Linux would give them.
const (
	verbsPath, verbsMajor, verbsMinor = "/dev/infiniband/uverbs0", 231, 192
	cmPath, cmMajor, cmMinor          = "/dev/infiniband/rdma_cm", 10, 58
)

// prefixes lists the paths that are looked up in the tree instead of the real file system. This also hides
// any real RDMA devices.
var prefixes = []string{"/dev/infiniband", "/sys/class/infiniband", "/sys/class/misc/rdma_cm"}

// A tree is a temporary folder with the files by which programs find the device.
type tree struct{ *os.Root }

func newTree(dev *transport.Device, guid [8]byte) (tree, error) {
	folder, err := os.MkdirTemp("", "roce-exec-")
	if err != nil {
		return tree{}, err
	}
	root, err := os.OpenRoot(folder)
	if err != nil {
		return tree{}, errors.Join(err, os.Remove(folder))
	}
	t := tree{root}
	for name, text := range describe(dev, guid) {
		if err := errors.Join(root.MkdirAll(path.Dir(name[1:]), 0o755), root.WriteFile(name[1:], []byte(text+"\n"), 0o444)); err != nil {
			t.remove()
			return tree{}, err
		}
	}
	return t, nil
}

func (t tree) remove() { _ = errors.Join(t.Close(), os.RemoveAll(t.Name())) } // the system cleans up what is left

// describe returns the contents of the tree's files, by path. The guid is the device's 64-bit identifier.
func describe(dev *transport.Device, guid [8]byte) map[string]string {
	const (
		verbs = "/sys/class/infiniband_verbs/"
		node  = "/sys/class/infiniband/" + uverbs.Name + "/"
	)
	port, interfaceName := fmt.Sprint(node, "ports/", uverbs.Port, "/"), "lo"
	for _, entry := range dev.GIDs() {
		if in, err := net.InterfaceByIndex(entry.Interface); err == nil {
			interfaceName = in.Name
		}
	}
	files := map[string]string{
		verbsPath: "", cmPath: "",

		"/sys/class/misc/rdma_cm/abi_version": "4",
		"/sys/class/misc/rdma_cm/dev":         fmt.Sprint(cmMajor, ":", cmMinor),
		verbs + "abi_version":                 "6",
		verbs + "uverbs0/abi_version":         "2",
		verbs + "uverbs0/ibdev":               uverbs.Name,
		verbs + "uverbs0/dev":                 fmt.Sprint(verbsMajor, ":", verbsMinor),

		node + "node_type": "1: CA", node + "node_desc": "roce exec", node + "fw_ver": "", node + "parent": interfaceName,
		node + "node_guid": inGroups(guid[:]), node + "sys_image_guid": inGroups(guid[:]),
		node + "device/net/" + interfaceName + "/dev_port": "0",

		port + "state": "4: ACTIVE", port + "phys_state": "5: LinkUp", port + "link_layer": "Ethernet",
		port + "rate": "10 Gb/sec (1X FDR10)", port + "lid": "0x0", port + "pkeys/0": "0xffff",
		port + "lid_mask_count": "0", port + "sm_lid": "0x0", port + "sm_sl": "0", port + "cap_mask": "0x00010000",
	}
	for index := range uverbs.GIDs {
		var gid [16]byte
		if index < uverbs.UsedGIDs {
			gid = dev.Addr().Addr().As16()
		}
		// A GID is an address of the device, in IPv6 form. On Linux, reading these two files fails for an
		// empty entry of the GID table. Here they are readable, since libibverbs only needs them to exist.
		files[fmt.Sprint(port, "gid_attrs/types/", index)] = "RoCE v2"
		files[fmt.Sprint(port, "gid_attrs/ndevs/", index)] = interfaceName
		files[fmt.Sprint(port, "gids/", index)] = inGroups(gid[:])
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
