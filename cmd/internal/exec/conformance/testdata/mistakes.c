// Each function makes one mistake that roce exec --check reports, or with "mended" does the same thing right.
// Apart from the checker's verdict, they all succeed.
#define _GNU_SOURCE
#include <stdbool.h>

#include "rig.h"

static bool wrong;

static void request(struct ibv_qp *qp, struct ibv_send_wr wr, struct ibv_mr *local)
{
	struct ibv_sge sge = {(uintptr_t)local->addr, 64, local->lkey};
	struct ibv_send_wr *bad;
	wr.wr_id = 0x77, wr.sg_list = &sge, wr.num_sge = 1;
	WANT(!ibv_post_send(qp, &wr, &bad));
}

static struct ibv_send_wr to_region(struct rig *r, enum ibv_wr_opcode op, int flags)
{
	return (struct ibv_send_wr){.opcode = op, .send_flags = flags, .wr.rdma = {(uintptr_t)r->to->addr, r->to->rkey}};
}

static void receive(struct rig *r)
{
	struct ibv_sge sge = {(uintptr_t)r->to->addr, 64, r->to->lkey};
	struct ibv_recv_wr wr = {.wr_id = 0x88, .sg_list = &sge, .num_sge = 1}, *bad;
	WANT(!ibv_post_recv(r->peer, &wr, &bad));
}

// A queue pair that signals only what it is told to, with a CQ of its own.
static struct rig selective(enum ibv_qp_type type, int cqe)
{
	struct rig r = in_init();
	WANT(r.cq = ibv_create_cq(r.context, cqe, NULL, NULL, 0));
	struct ibv_qp_init_attr init = {.send_cq = r.cq, .recv_cq = r.cq, .cap = {3, 3, 1, 1, 0}, .qp_type = type};
	WANT((r.qp = ibv_create_qp(r.pd, &init)) && (r.peer = ibv_create_qp(r.pd, &init)));
	to_init(&r);
	if (type == IBV_QPT_RC) {
		join_up(&r);
		return r;
	}
	int reliable = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	WANT(!to_rtr(r.qp, r.peer, reliable) && !to_rtr(r.peer, r.qp, reliable));
	WANT(!ibv_modify_qp(r.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE | IBV_QP_SQ_PSN));
	return r;
}

static void await_byte(const struct ibv_mr *mr)
{
	while (!*(volatile char *)mr->addr)
		usleep(20);
}

static void reused_buffer(void)
{
	struct rig r = connected();
	request(r.qp, to_region(&r, IBV_WR_RDMA_WRITE, 0), r.from);
	if (wrong)
		((char *)r.from->addr)[63]++;
	WANT(next_status(&r) == IBV_WC_SUCCESS);
	((char *)r.from->addr)[63]++;
}

static void reused_unsignalled(void)
{
	struct rig r = selective(IBV_QPT_RC, 4);
	request(r.qp, to_region(&r, IBV_WR_RDMA_WRITE, 0), r.from);
	if (wrong)
		((char *)r.from->addr)[63]++;
	await_byte(r.to);
}

// The device itself changes the second request's buffer, which is no mistake.
static void changed_under_read(void)
{
	struct rig r = connected();
	request(r.qp, to_region(&r, IBV_WR_RDMA_READ, 0), r.from);
	if (wrong)
		*(char *)r.from->addr = 0;
	request(r.qp, to_region(&r, IBV_WR_RDMA_WRITE, IBV_SEND_FENCE), r.from);
	WANT(next_status(&r) == IBV_WC_SUCCESS && next_status(&r) == IBV_WC_SUCCESS);
}

static void deregistered_send(void)
{
	struct rig r = connected();
	receive(&r);
	request(r.qp, (struct ibv_send_wr){.opcode = IBV_WR_SEND}, r.from);
	if (!wrong)
		WANT(next_status(&r) == IBV_WC_SUCCESS && next_status(&r) == IBV_WC_SUCCESS);
	WANT(!ibv_dereg_mr(r.from));
	if (wrong)
		next_status(&r);
}

static void deregistered_receive(void)
{
	struct rig r = connected();
	receive(&r);
	if (!wrong)
		WANT(!ibv_destroy_qp(r.peer));
	WANT(!ibv_dereg_mr(r.to));
}

static void unmapped_receive(void)
{
	struct rig r = connected();
	receive(&r);
	if (!wrong)
		WANT(!ibv_destroy_qp(r.peer));
	WANT(!munmap(r.to->addr, SIZE));
}

static void unmapped_then_filled(void)
{
	struct rig r = connected();
	receive(&r);
	WANT(!munmap((char *)r.to->addr + (wrong ? 0 : SIZE / 2), SIZE / 2));
	request(r.qp, (struct ibv_send_wr){.opcode = IBV_WR_SEND}, r.from);
	WANT(next_status(&r) == (wrong ? IBV_WC_LOC_PROT_ERR : IBV_WC_SUCCESS));
}

static void unmapped_source(void)
{
	struct rig r = connected();
	WANT(!munmap((char *)r.from->addr + (wrong ? 0 : SIZE / 2), SIZE / 2));
	request(r.qp, to_region(&r, IBV_WR_RDMA_WRITE, 0), r.from);
	WANT(next_status(&r) == (wrong ? IBV_WC_LOC_PROT_ERR : IBV_WC_SUCCESS));
}

static void unmapped_target(void)
{
	struct rig r = connected();
	WANT(!munmap((char *)r.to->addr + (wrong ? 0 : SIZE / 2), SIZE / 2));
	request(r.qp, to_region(&r, IBV_WR_RDMA_WRITE, 0), r.from);
	WANT(next_status(&r) == (wrong ? IBV_WC_REM_OP_ERR : IBV_WC_SUCCESS));
}

// Nothing fails for this, so the SEND after it shows that it has arrived.
static void unmapped_unreliable(void)
{
	struct rig r = selective(IBV_QPT_UC, 4);
	struct ibv_send_wr write = to_region(&r, IBV_WR_RDMA_WRITE, 0);
	receive(&r);
	write.wr.rdma.remote_addr += SIZE / 2;
	if (wrong)
		WANT(!munmap((char *)r.to->addr + SIZE / 2, SIZE / 2));
	request(r.qp, write, r.from);
	request(r.qp, (struct ibv_send_wr){.opcode = IBV_WR_SEND}, r.from);
	WANT(next_status(&r) == IBV_WC_SUCCESS);
}

static void never_signalled(void)
{
	struct rig r = selective(IBV_QPT_RC, 4);
	for (int i = 1; i <= 9; i++) {
		bool signals = !wrong && i % 3 == 0;
		*(char *)r.to->addr = 0;
		request(r.qp, to_region(&r, IBV_WR_RDMA_WRITE, signals ? IBV_SEND_SIGNALED : 0), r.from);
		await_byte(r.to);
		if (signals)
			WANT(next_status(&r) == IBV_WC_SUCCESS);
		if (wrong && i == 4)
			return;
	}
}

static void never_polled(void)
{
	struct rig r = selective(IBV_QPT_RC, 4);
	for (int i = 1; i <= 4; i++) {
		request(r.qp, to_region(&r, IBV_WR_RDMA_WRITE, i == 3 ? IBV_SEND_SIGNALED : 0), r.from);
		if (!wrong && i == 3)
			WANT(next_status(&r) == IBV_WC_SUCCESS);
	}
}

static void destroyed_address(void)
{
	struct rig r = in_init();
	struct ibv_qp_init_attr init = {.send_cq = r.cq, .recv_cq = r.cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_UD, .sq_sig_all = 1};
	struct ibv_ah_attr to = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = 1, .hop_limit = 1}};
	struct ibv_ah *ah;
	WANT((r.qp = ibv_create_qp(r.pd, &init)) && !ibv_query_gid(r.context, 1, 1, &to.grh.dgid) && (ah = ibv_create_ah(r.pd, &to)));
	WANT(!ibv_modify_qp(r.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT, .port_num = 1}, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	WANT(!ibv_modify_qp(r.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTR}, IBV_QP_STATE));
	WANT(!ibv_modify_qp(r.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE | IBV_QP_SQ_PSN));
	request(r.qp, (struct ibv_send_wr){.opcode = IBV_WR_SEND, .wr.ud = {ah, r.qp->qp_num, 0}}, r.from);
	if (!wrong)
		WANT(next_status(&r) == IBV_WC_SUCCESS);
	WANT(!ibv_destroy_ah(ah));
	if (wrong)
		next_status(&r);
}

static void small_cq(void)
{
	struct rig r = selective(IBV_QPT_RC, wrong ? 2 : 3);
	for (int i = 0; i < 3; i++)
		receive(&r);
	WANT(!ibv_modify_qp(r.peer, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
	for (int i = 0; i < 3; i++)
		WANT(next_status(&r) == IBV_WC_WR_FLUSH_ERR);
}

static void busy_cq(void)
{
	struct rig r = connected();
	if (!wrong)
		WANT(!ibv_destroy_qp(r.qp) && !ibv_destroy_qp(r.peer));
	WANT(ibv_destroy_cq(r.cq) == (wrong ? EBUSY : 0));
}

static void leak(void)
{
	struct rig r = connected();
	WANT(!ibv_destroy_qp(r.qp) && !ibv_destroy_qp(r.peer) && !ibv_destroy_cq(r.cq) && !ibv_dereg_mr(r.from));
	if (!wrong)
		WANT(!ibv_dereg_mr(r.to) && !ibv_dealloc_pd(r.pd));
	WANT(!ibv_close_device(r.context));
}

// The limit is to be three regions' worth.
static void much_memory(void)
{
	struct rig r = connected();
	for (int i = 0; i < 4; i++) {
		struct ibv_mr *mr = ibv_reg_mr(r.pd, map(), SIZE, 0);
		WANT(mr && (wrong || !ibv_dereg_mr(mr)));
	}
}

int main(int argc, char **argv)
{
	static const struct scenario mistakes[] = {
		SCENARIO(reused_buffer), SCENARIO(reused_unsignalled), SCENARIO(changed_under_read), SCENARIO(deregistered_send),
		SCENARIO(deregistered_receive), SCENARIO(unmapped_receive), SCENARIO(unmapped_source), SCENARIO(unmapped_target),
		SCENARIO(unmapped_unreliable), SCENARIO(never_signalled), SCENARIO(small_cq), SCENARIO(busy_cq), SCENARIO(leak),
		SCENARIO(unmapped_then_filled), SCENARIO(never_polled), SCENARIO(destroyed_address), SCENARIO(much_memory), {0},
	};
	WANT(argc == 3);
	wrong = strcmp(argv[2], "mended");
	return play(mistakes, argv[1]);
}
