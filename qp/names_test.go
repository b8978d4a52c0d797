package qp_test

import (
	"fmt"
	"testing"

	"github.com/goroce/roce/qp"
)

func TestValuesPrintAsInLibibverbs(t *testing.T) {
	for want, value := range map[string]fmt.Stringer{
		"RDMA_WRITE_WITH_IMM":   qp.WriteImm,
		"RECV_RDMA_WITH_IMM":    qp.CompletedRecvWriteImm,
		"RETRY_EXC_ERR":         qp.RetryExceeded,
		"SRQ_LIMIT_REACHED":     qp.EventSRQLimit,
		"FENCE|INLINE":          qp.Fence | qp.Inline,
		"GRH|WITH_IMM|WITH_INV": qp.WithGRH | qp.WithImm | qp.WithInvalidate,
		"GRH|0x4":               qp.WithGRH | 4,
		"0x0":                   qp.CompletionFlags(0),
		"EventType(200)":        qp.EventType(200),
	} {
		equal(t, "name", value.String(), want)
	}
}
