//go:build linux && (amd64 || arm64)

package supervisor

import "github.com/goroce/roce/cmd/internal/exec/child"

// An onDemand is a [child.Memory] that follows its process's mappings, as on-demand paging does.
type onDemand struct{ memory *memory }

func (c *call) MemoryOnDemand(start pointer, length uint64) (child.Memory, error) {
	if _, err := extentOf(start, length); err != nil {
		return nil, err
	}
	m, err := c.openMemory()
	if err != nil {
		return nil, err
	}
	return onDemand{m}, nil
}

func (d onDemand) Read(p []byte, from pointer) error { return d.access(d.memory.read, p, from, false) }
func (d onDemand) Write(p []byte, to pointer) error  { return d.access(d.memory.write, p, to, true) }
func (onDemand) Check(pointer, int) error            { return nil }
func (d onDemand) Close()                            { d.memory.close() }

// access checks the pages' protection itself, since the file of a process's memory ignores that.
func (d onDemand) access(move func([]byte, pointer) error, p []byte, at pointer, writes bool) error {
	e := extent{uint64(at), uint64(at) + uint64(len(p))}
	mappings, _ := mappingsOf(d.memory.pid, e) // it fails if the process has ended
	if err := checkMapped(e, mappings, writes); err != nil {
		return err
	}
	return move(p, at)
}
