/* A libibverbs program under remote control, for what no stock tool sends.
 *
 *   peer TCP_PORT
 *
 * Each connection gets a process with one queue pair, one completion queue and
 * one registered buffer. A request is a line with a verb and up to ten numbers;
 * the reply is numbers and "ok", or "error" and a cause. Opcodes, flags and
 * states are libibverbs' own numbers. A GID is two numbers, its big-endian
 * halves. verbs_peer_test.go is the other end.
 */
#define _GNU_SOURCE
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <rdma/rdma_user_rxe.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define NEED(x) do { if (!(x)) { printf("error %s: %m\n", #x); exit(1); } } while (0)
#define TRY(x) NEED(!(errno = (x)))

enum { QKEY = 0x11223344, PATIENCE_S = 60, WR_FLUSH = 14 };
static const uint64_t MARKED = 0x5a6b7c8d9eafb0c1; /* the ID of a READ that is to become a FLUSH */

static struct ibv_context *ctx;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static struct ibv_ah *ah;
static uint32_t remote_qpn;
static uint8_t *buf;

typedef const uint64_t *args;

static void say(uint64_t n) { printf(" %lu", n); }

static union ibv_gid gid(args a) { return (union ibv_gid){.global = {htobe64(a[0]), htobe64(a[1])}}; }

static struct ibv_sge span(uint64_t offset, uint64_t length)
{
	NEED(offset <= mr->length && length <= mr->length - offset);
	return (struct ibv_sge){(uintptr_t)buf + offset, length, mr->lkey};
}

static struct ibv_wc next_completion(void)
{
	struct ibv_wc wc = {0};

	for (time_t start = time(NULL); ibv_poll_cq(cq, 1, &wc) < 1; usleep(200))
		NEED(time(NULL) - start < PATIENCE_S);
	return wc;
}

/* create TYPE SIZE ACCESS: QPN ADDRESS RKEY */
static void create(args a)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_comp_channel *channel;

	NEED(devices && devices[0] && (ctx = ibv_open_device(devices[0])));
	NEED((channel = ibv_create_comp_channel(ctx)) && !fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	NEED((pd = ibv_alloc_pd(ctx)) && (cq = ibv_create_cq(ctx, 256, NULL, channel, 0)));
	NEED(buf = aligned_alloc(4096, a[1]));
	NEED(mr = ibv_reg_mr(pd, memset(buf, 0, a[1]), a[1], (unsigned)a[2]));
	struct ibv_qp_init_attr_ex init = {
		.send_cq = cq, .recv_cq = cq, .cap = {64, 64, 1, 1, 64}, .qp_type = a[0], .pd = pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = a[0] == IBV_QPT_RC ? IBV_QP_EX_WITH_ATOMIC_WRITE | IBV_QP_EX_WITH_RDMA_READ : 0,
	};
	NEED(qp = ibv_create_qp_ex(ctx, &init));
	say(qp->qp_num), say((uintptr_t)buf), say(mr->rkey);
}

/* aim GID_INDEX GID GID QPN: chooses where datagrams go, or whom to connect to. */
static struct ibv_ah_attr path = {.is_global = 1, .port_num = 1, .grh.hop_limit = 64};

static void aim(args a)
{
	path.grh.sgid_index = a[0];
	path.grh.dgid = gid(a + 1);
	remote_qpn = a[3];
	if (qp->qp_type == IBV_QPT_UD)
		NEED(ah = ibv_create_ah(pd, &path));
}

/* connect MTU RECEIVE_PSN SEND_PSN ACCESS RNR_RETRIES */
static void connect_qp(args a)
{
	int rc = qp->qp_type == IBV_QPT_RC, ud = qp->qp_type == IBV_QPT_UD;
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY, .ah_attr = path, .dest_qp_num = remote_qpn,
		.path_mtu = __builtin_ctz(a[0]) - 7, .rq_psn = a[1], .sq_psn = a[2], .qp_access_flags = a[3],
		.rnr_retry = a[4], .retry_cnt = 7, .timeout = 14, .min_rnr_timer = 20,
		.max_rd_atomic = 16, .max_dest_rd_atomic = 128,
	};

	TRY(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
		(ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS)));
	attr.qp_state = IBV_QPS_RTR;
	TRY(ibv_modify_qp(qp, &attr, IBV_QP_STATE |
		(ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
		(rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0)));
	attr.qp_state = IBV_QPS_RTS;
	TRY(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN |
		(rc ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0)));
}

/* put OFFSET LENGTH, then that many raw bytes */
static void put(args a) { NEED(fread((void *)span(a[0], a[1]).addr, 1, a[1], stdin) == a[1]); }

/* get OFFSET LENGTH: a space and that many raw bytes */
static void get(args a)
{
	putchar(' ');
	fwrite((void *)span(a[0], a[1]).addr, 1, a[1], stdout);
}

/* recv ID OFFSET LENGTH */
static void post_recv(args a)
{
	struct ibv_sge sge = span(a[1], a[2]);
	struct ibv_recv_wr wr = {.wr_id = a[0], .sg_list = &sge, .num_sge = a[2] > 0}, *bad;

	TRY(ibv_post_recv(qp, &wr, &bad));
}

/* Finds a request in the send queue that rxe shares with this process. */
static struct rxe_send_wqe *find_wqe(uint64_t id)
{
	FILE *maps = fopen("/proc/self/maps", "r");
	uint64_t *word, *end, *found = NULL;
	char line[512];

	NEED(maps);
	while (!found && fgets(line, sizeof line, maps))
		if (strstr(line, "uverbs") && sscanf(line, "%p-%p", (void **)&word, (void **)&end) == 2)
			found = memmem(word, (end - word) * sizeof *word, &id, sizeof id);
	fclose(maps);
	NEED(found);
	return (struct rxe_send_wqe *)found;
}

/* Debian 12's libibverbs is older than FLUSH, but the kernel is not. So a READ
 * of the same range becomes a FLUSH in the queue, before the kernel is told. */
static void turn_into_flush(uint64_t id, uint32_t rkey, uint8_t placement, uint8_t selectivity)
{
	struct rxe_send_wqe *wqe = find_wqe(MARKED);
	struct { uint64_t addr; uint32_t length, rkey; uint8_t placement, selectivity; } flush =
		{wqe->iova, wqe->dma.length, rkey, placement, selectivity};

	wqe->wr.wr_id = id;
	wqe->wr.opcode = WR_FLUSH;
	memcpy(&wqe->wr.wr, &flush, sizeof flush);
}

/* send ID OPCODE FLAGS OFFSET LENGTH ADDRESS RKEY X Y, where X and Y are the
 * immediate, the key to invalidate, compare (or add) and swap, or placement and
 * selectivity. */
static void post_send(args a)
{
	struct ibv_sge sge = span(a[3], a[4]);
	struct ibv_send_wr wr = {.wr_id = a[0], .opcode = a[1], .send_flags = a[2], .sg_list = &sge,
		.num_sge = a[4] > 0, .imm_data = htobe32(a[7]), .wr.rdma = {a[5], a[6]}}, *bad;
	struct ibv_qp_ex *ex = ibv_qp_to_qp_ex(qp);

	if (a[1] == IBV_WR_ATOMIC_WRITE || a[1] == WR_FLUSH) {
		ibv_wr_start(ex);
		ex->wr_id = a[1] == WR_FLUSH ? MARKED : a[0], ex->wr_flags = a[2];
		if (a[1] == WR_FLUSH) {
			ibv_wr_rdma_read(ex, a[6], a[5]);
			ibv_wr_set_sge_list(ex, 1, &sge);
			turn_into_flush(a[0], a[6], a[7], a[8]);
		} else {
			ibv_wr_atomic_write(ex, a[6], a[5], (void *)sge.addr);
		}
		TRY(ibv_wr_complete(ex));
		return;
	}
	if (a[1] == IBV_WR_SEND_WITH_INV)
		wr.invalidate_rkey = a[7];
	if (a[1] == IBV_WR_ATOMIC_CMP_AND_SWP || a[1] == IBV_WR_ATOMIC_FETCH_AND_ADD)
		wr.wr.atomic = (typeof(wr.wr.atomic)){a[5], a[7], a[8], a[6]};
	if (ah)
		wr.wr.ud = (typeof(wr.wr.ud)){ah, remote_qpn, QKEY};
	TRY(ibv_post_send(qp, &wr, &bad));
}

/* wait: ID STATUS OPCODE FLAGS LENGTH IMMEDIATE_OR_KEY QPN SOURCE_QPN */
static void wait_cq(args)
{
	struct ibv_wc wc = next_completion();

	say(wc.wr_id), say(wc.status), say(wc.opcode), say(wc.wc_flags), say(wc.byte_len);
	say(wc.wc_flags & IBV_WC_WITH_IMM ? be32toh(wc.imm_data) : wc.invalidated_rkey);
	say(wc.qp_num), say(wc.src_qp);
}

/* solicited: whether a solicited completion came since the last call */
static void solicited(args)
{
	void *unused;
	int notified = !ibv_get_cq_event(cq->channel, &cq, &unused);

	TRY(ibv_req_notify_cq(cq, 1));
	say(notified);
}

/* window OFFSET LENGTH: the RKEY of a new, writable type 2 window */
static void window(args a)
{
	struct ibv_mw *mw = ibv_alloc_mw(pd, IBV_MW_TYPE_2);

	NEED(mw);
	struct ibv_send_wr wr = {.opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED,
		.bind_mw = {mw, ibv_inc_rkey(mw->rkey), {mr, span(a[0], a[1]).addr, a[1], IBV_ACCESS_REMOTE_WRITE}}}, *bad;
	TRY(ibv_post_send(qp, &wr, &bad));
	NEED(next_completion().status == IBV_WC_SUCCESS);
	say(wr.bind_mw.rkey);
}

/* attach GID GID. rxe leaves joining the IP group to its user. */
static void attach(args a)
{
	union ibv_gid group = gid(a);
	int ipv4 = !a[0], fd = socket(ipv4 ? AF_INET : AF_INET6, SOCK_DGRAM, 0);
	struct ip_mreqn join4 = {.imr_multiaddr = {htobe32(a[1])}, .imr_ifindex = if_nametoindex("eth0")};
	struct ipv6_mreq join6 = {.ipv6mr_interface = join4.imr_ifindex};

	memcpy(&join6.ipv6mr_multiaddr, &group, sizeof group);
	if (ipv4)
		NEED(!setsockopt(fd, IPPROTO_IP, IP_ADD_MEMBERSHIP, &join4, sizeof join4));
	else
		NEED(!setsockopt(fd, IPPROTO_IPV6, IPV6_JOIN_GROUP, &join6, sizeof join6));
	TRY(ibv_attach_mcast(qp, &group, 0));
}

/* Keeps replacing a record, laid out as package mr documents it, with words that
 * all hold its version. It dawdles in mid-write so that readers meet it there
 * even on one processor. */
static void *write_record(void *size)
{
	_Atomic uint64_t *counter = (void *)buf, *data = counter + 1;
	size_t words = (size_t)size / 8;

	for (uint64_t version = 1;; version++) {
		*counter = htole64(2 * version - 1);
		for (size_t i = 0; i < words; i++) {
			if (i == words / 2)
				usleep(200);
			data[i] = htole64(version);
		}
		*counter = htole64(2 * version);
		usleep(100 << version % 9);
	}
	return NULL;
}

/* scribble SIZE */
static void scribble(args a)
{
	pthread_t thread;

	span(8, a[0]);
	TRY(pthread_create(&thread, NULL, write_record, (void *)a[0]));
}

static const struct verb { const char *name; void (*run)(args); } verbs[] = {
	{"create", create}, {"aim", aim}, {"connect", connect_qp}, {"put", put}, {"get", get},
	{"recv", post_recv}, {"send", post_send}, {"wait", wait_cq}, {"solicited", solicited},
	{"window", window}, {"attach", attach}, {"scribble", scribble}, {0},
};

static void serve(void)
{
	char line[512];

	while (fgets(line, sizeof line, stdin)) {
		const struct verb *verb = verbs;
		char *name = strtok(line, " \n"), *word;
		uint64_t a[10] = {0};

		for (int n = 0; n < 10 && (word = strtok(NULL, " \n")); n++)
			a[n] = strtoull(word, NULL, 10);
		while (name && verb->name && strcmp(verb->name, name))
			verb++;
		NEED(name && verb->name && (qp || verb->run == create));
		verb->run(a);
		puts(" ok");
		fflush(stdout);
	}
}

int main(int argc, char **argv)
{
	NEED(argc == 2);
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[1]))};
	int on = 1, listener = socket(AF_INET, SOCK_STREAM, 0), conn;

	NEED(ibv_get_device_list(NULL)); /* loads the providers once, for every child */
	NEED(!setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on));
	NEED(!setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on));
	NEED(!bind(listener, (struct sockaddr *)&address, sizeof address) && !listen(listener, 16));
	signal(SIGCHLD, SIG_IGN);
	for (;; close(conn)) {
		NEED((conn = accept(listener, NULL, NULL)) >= 0);
		if (!fork()) {
			NEED(dup2(conn, 0) == 0 && dup2(conn, 1) == 1 && !close(listener));
			serve();
			return 0;
		}
	}
}
