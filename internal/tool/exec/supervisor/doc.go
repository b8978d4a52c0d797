// Package supervisor runs a program with device files that do not exist, and without privilege. A
// seccomp filter has the program wait in a few system calls while the supervisor looks at them
// (filter.go). Those that concern the devices are answered here, and the others go on unchanged.
//
// It needs Linux on amd64 or arm64.
package supervisor
