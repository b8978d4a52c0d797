// What the test programs share: two queue pairs that are connected to each other.
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define WANT(x) \
	do { \
		if (!(x)) { \
			fprintf(stderr, "line %d: not %s (errno %d)\n", __LINE__, #x, errno); \
			exit(1); \
		} \
	} while (0)

enum { SIZE = 1 << 18, FLUSH_GLOBAL = 1 << 8 };
static const int all_rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

// A rig is two queue pairs, of which only the first makes requests, and two regions.
struct rig {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp, *peer;
	struct ibv_mr *from, *to;
};

static inline void *map(void) { return mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

static inline void to_init(struct rig *r)
{
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = all_rights | FLUSH_GLOBAL};
	int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
	WANT(!ibv_modify_qp(r->qp, &attr, mask) && !ibv_modify_qp(r->peer, &attr, mask));
}

static inline struct rig in_init(void)
{
	struct rig r;
	struct ibv_device **devices = ibv_get_device_list(NULL);
	WANT(devices && devices[0] && !devices[1]);
	WANT(r.context = ibv_open_device(devices[0]));
	WANT(r.pd = ibv_alloc_pd(r.context));
	WANT(r.channel = ibv_create_comp_channel(r.context));
	WANT(r.cq = ibv_create_cq(r.context, 16, NULL, r.channel, 0));
	WANT(r.from = ibv_reg_mr(r.pd, map(), SIZE, all_rights));
	WANT(r.to = ibv_reg_mr(r.pd, map(), SIZE, all_rights | FLUSH_GLOBAL));
	for (int i = 0; i < SIZE; i++)
		((char *)r.from->addr)[i] = 1 + i % 101;
	struct ibv_qp_init_attr_ex init = {
		.send_cq = r.cq, .recv_cq = r.cq, .cap = {4, 4, 1, 1, 8}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1,
		.pd = r.pd, .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
	};
#ifdef WITH_FLUSH
	init.send_ops_flags |= IBV_QP_EX_WITH_FLUSH | IBV_QP_EX_WITH_ATOMIC_WRITE;
#endif
	WANT((r.qp = ibv_create_qp_ex(r.context, &init)) && (r.peer = ibv_create_qp_ex(r.context, &init)));
	to_init(&r);
	return r;
}

static inline int to_rtr(struct ibv_qp *qp, struct ibv_qp *peer, int omitted)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp_num, .max_dest_rd_atomic = 1,
		.ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = 1, .hop_limit = 1}},
	};
	WANT(!ibv_query_gid(qp->context, 1, 1, &attr.ah_attr.grh.dgid));
	int mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	return ibv_modify_qp(qp, &attr, mask & ~omitted);
}

static inline void to_rts(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTS, .timeout = 15, .retry_cnt = 7, .max_rd_atomic = 1};
	WANT(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

static inline void join_up(struct rig *r)
{
	WANT(!to_rtr(r->qp, r->peer, 0) && !to_rtr(r->peer, r->qp, 0));
	to_rts(r->qp);
}

static inline struct rig connected(void)
{
	struct rig r = in_init();
	join_up(&r);
	return r;
}

static inline enum ibv_wc_status next_status(struct rig *r)
{
	struct ibv_wc wc;
	while (ibv_poll_cq(r->cq, 1, &wc) == 0)
		usleep(20);
	return wc.status;
}

static inline int post(struct rig *r, enum ibv_wr_opcode op, uint32_t length, uint32_t rkey)
{
	struct ibv_sge sge = {(uintptr_t)r->from->addr, length, r->from->lkey};
	struct ibv_send_wr wr = {.opcode = op, .sg_list = &sge, .num_sge = 1, .wr.rdma = {(uintptr_t)r->to->addr, rkey}}, *bad;
	return ibv_post_send(r->qp, &wr, &bad);
}

static inline enum ibv_wc_status write_all(struct rig *r, uint32_t rkey)
{
	WANT(!post(r, IBV_WR_RDMA_WRITE, SIZE, rkey));
	return next_status(r);
}

static inline void copy(struct rig *r)
{
	WANT(write_all(r, r->to->rkey) == IBV_WC_SUCCESS);
	WANT(!memcmp(r->from->addr, r->to->addr, SIZE));
	memset(r->from->addr, 0, SIZE);
	WANT(!post(r, IBV_WR_RDMA_READ, SIZE, r->to->rkey) && next_status(r) == IBV_WC_SUCCESS);
	WANT(!memcmp(r->from->addr, r->to->addr, SIZE));
}

struct scenario {
	const char *name;
	void (*run)(void);
};

#define SCENARIO(f) {#f, f}

// play runs the scenario with a name, from a list that ends with an empty one.
static inline int play(const struct scenario *list, const char *name)
{
	while (list->name && strcmp(list->name, name))
		list++;
	WANT(list->name);
	list->run();
	return 0;
}
