// Package rxe holds the tests that run against Linux's rdma_rxe. They share one
// lab, and skip unless it is asked for:
//
//	sudo env PATH="$PATH" ROCE_RXE=1 go test -count=1 ./conformance/rxe/...
//
// Package [github.com/goroce/roce/conformance/rxe/lab] explains how to add one.
package rxe
