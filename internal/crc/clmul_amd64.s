//go:build !race

#include "textflag.h"

// FOLD moves the bytes in sum forward by the distance that factors are for, and adds them to next.
// The result is in sum.
#define FOLD(factors, sum, next, scratch) \
	VPCLMULQDQ $0x00, factors, sum, scratch \
	VPCLMULQDQ $0x11, factors, sum, sum     \
	VPXOR      next, scratch, scratch       \
	VPXOR      scratch, sum, sum

// COPY moves 128 bytes from DX to SI, and asks for those that will be needed in about 100 ns.
#define COPY \
	VMOVDQU    (DX), Y6   \
	VMOVDQU    32(DX), Y7 \
	VMOVDQU    64(DX), Y8 \
	VMOVDQU    96(DX), Y9 \
	VMOVDQU    Y6, (SI)   \
	VMOVDQU    Y7, 32(SI) \
	VMOVDQU    Y8, 64(SI) \
	VMOVDQU    Y9, 96(SI) \
	PREFETCHT0 2048(DX)   \
	PREFETCHT0 2112(DX)   \
	ADDQ       $128, DX

// func clmul(register uint32, p []byte, from *byte) uint32
TEXT ·clmul(SB), NOSPLIT, $0-44
	MOVL  register+0(FP), AX
	MOVQ  p_base+8(FP), SI
	MOVQ  p_len+16(FP), CX
	MOVQ  from+32(FP), DX
	TESTQ DX, DX
	JZ    start
	COPY

start:
	VBROADCASTI128 ·folds+48(SB), Y5
	VMOVD          AX, X0
	VPXOR          (SI), Y0, Y0
	CMPQ           CX, $128
	JB             first32

	// Four sums of 32 bytes each hide the latency of the multiplier.
	VMOVDQU        32(SI), Y1
	VMOVDQU        64(SI), Y2
	VMOVDQU        96(SI), Y3
	VBROADCASTI128 ·folds+0(SB), Y4
	JMP            next128

by128:
	TESTQ DX, DX
	JZ    fold128
	COPY

fold128:
	FOLD(Y4, Y0, (SI), Y6)
	FOLD(Y4, Y1, 32(SI), Y7)
	FOLD(Y4, Y2, 64(SI), Y8)
	FOLD(Y4, Y3, 96(SI), Y9)

next128:
	ADDQ $128, SI
	SUBQ $128, CX
	CMPQ CX, $128
	JAE  by128

	FOLD(Y5, Y2, Y3, Y6)
	VBROADCASTI128 ·folds+32(SB), Y4
	FOLD(Y4, Y1, Y2, Y7)
	VBROADCASTI128 ·folds+16(SB), Y4
	FOLD(Y4, Y0, Y1, Y8)
	JMP            next32

by32:
	FOLD(Y5, Y0, (SI), Y6)

first32:
	ADDQ $32, SI
	SUBQ $32, CX

next32:
	CMPQ CX, $32
	JAE  by32

	VMOVDQU      ·folds+64(SB), X4
	VEXTRACTI128 $1, Y0, X1
	FOLD(X4, X0, X1, X6)
	TESTQ        CX, CX
	JZ           reduce
	FOLD(X4, X0, (SI), X6)

reduce:
	// From 128 bits to 96, and then to 64. X3 masks the low 32 bits.
	VPCLMULQDQ $0x10, X4, X0, X1
	VPSRLDQ    $8, X0, X0
	VPXOR      X1, X0, X0
	VPCMPEQB   X3, X3, X3
	VPSRLQ     $32, X3, X3
	VPAND      X3, X0, X1
	VPSRLDQ    $4, X0, X0
	VPCLMULQDQ $0x00, ·reduction+0(SB), X1, X1
	VPXOR      X1, X0, X0

	// Barrett's division leaves the remainder.
	VPAND      X3, X0, X1
	VPCLMULQDQ $0x10, ·reduction+16(SB), X1, X1
	VPAND      X3, X1, X1
	VPCLMULQDQ $0x00, ·reduction+16(SB), X1, X1
	VPXOR      X1, X0, X0
	VPEXTRD    $1, X0, AX
	MOVL       AX, ret+40(FP)
	VZEROUPPER
	RET

// func extendedFeatures() uint32
TEXT ·extendedFeatures(SB), NOSPLIT, $0-4
	MOVL $7, AX
	XORL CX, CX
	CPUID
	MOVL CX, ret+0(FP)
	RET
