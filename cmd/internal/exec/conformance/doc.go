// Package conformance tests roce exec as a parent, and its devices against a program that lies. Tests
// that need gcc and rdma-core's headers skip without them. If ROCE_RDMA_CORE names the prefix of
// another rdma-core, they use that too. Stock programs run in conformance/rxe/exec.
package conformance
