//go:build !race

#include "textflag.h"

// Each sum waits for the one before, so the loads and stores between them cost nothing.
//
// func onePass(register uint32, dst []byte, src *byte) uint32
TEXT ·onePass(SB), NOSPLIT, $0-44
	MOVWU register+0(FP), R0
	MOVD  dst_base+8(FP), R1
	MOVD  dst_len+16(FP), R2
	MOVD  src+32(FP), R3

by32:
	LDP.P  16(R3), (R4, R5)
	LDP.P  16(R3), (R6, R7)
	STP.P  (R4, R5), 16(R1)
	STP.P  (R6, R7), 16(R1)
	CRC32X R4, R0
	CRC32X R5, R0
	CRC32X R6, R0
	CRC32X R7, R0
	SUBS   $32, R2
	BNE    by32

	MOVW R0, ret+40(FP)
	RET
