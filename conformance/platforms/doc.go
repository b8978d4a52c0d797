// Package platforms tests that two processes agree on descriptors, data, atomics
// and records whatever their byte order and word size. By default both run on this
// machine's architecture; with qemu-user-static the second can run on another:
//
//	go test ./conformance/platforms -arch s390x
package platforms
