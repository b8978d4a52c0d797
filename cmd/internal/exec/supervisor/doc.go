// Package supervisor runs a program and emulates device files for it, without needing privilege. A seccomp
// filter (filter.go) traps a few system calls: the calling thread blocks, and the kernel notifies the
// supervisor. The supervisor answers the calls that concern the emulated devices, and lets the kernel carry
// out the others unchanged. It also shows the devices' files (paths.go), follows the calls that unmap memory
// (unmap.go), and keeps signals from failing trapped calls (tracer.go).
//
// The devices are those of RDMA, and "the libraries" in this package are their users, libibverbs and
// librdmacm. They send a command to a device by writing it to the device's file.
//
// It needs Linux on amd64 or arm64.
package supervisor
