// Package exec tests stock RDMA programs under roce exec, as the user nobody: alone, against a
// second roce exec, and against rxe. It boots a lab of its own:
//
//	sudo env PATH="$PATH" ROCE_RXE=1 go test -count=1 ./conformance/rxe/exec
//
// Beside the lab's packages it needs python3-pyverbs, libfabric-bin, ucx-utils, openmpi-bin and
// libopenmpi-dev. If ROCE_RDMA_CORE names the prefix of another rdma-core, that is tried too.
package exec
