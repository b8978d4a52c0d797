// Package nvme tests examples/nvmeof against Linux's nvme-rdma initiator. It boots
// labs of its own, one for each kernel:
//
//	sudo env PATH="$PATH" ROCE_RXE=1 go test -count=1 ./conformance/rxe/nvme
//
// A benchmark measures the example beside the kernel's own target, nvmet-rdma:
//
//	sudo env PATH="$PATH" ROCE_RXE=1 go test -run '^$' -bench . -benchtime 5x ./conformance/rxe/nvme
package nvme
